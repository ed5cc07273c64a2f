use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use tempfile::TempDir;

use crate::{Hub, Model};

/// Answers as the hub does: small files through a relative redirect, large ones from separate storage.
fn answer(path: &str, endpoint: &str) -> (String, &'static str) {
    let found = |etag: &str, body: &'static str| {
        (format!("200 OK\r\nx-repo-commit: c0\r\netag: W/\"{etag}\"\r\ncontent-length: {}", body.len()), body)
    };
    let empty = |head: &str| (format!("{head}\r\ncontent-length: 0"), "");
    match path.rsplit('/').next().unwrap() {
        "config.json" => empty("307 Moved\r\nlocation: /api/config"),
        "config" => found("e1", "{}"),
        "model.safetensors.index.json" => found("e2", r#"{"weight_map": {"w": "part.safetensors"}}"#),
        "part.safetensors" => empty(&format!(
            "302 Found\r\nlocation: {endpoint}/storage\r\nx-repo-commit: c0\r\nx-linked-etag: \"e3\""
        )),
        "storage" => found("of-the-storage", "weights"),
        "cut" => ("200 OK\r\nx-repo-commit: c0\r\netag: e4\r\ncontent-length: 100".to_owned(), "short"),
        "gated" => empty("401 Unauthorized"),
        _ => empty("404 Not Found\r\nx-repo-commit: c0"),
    }
}

/// A model on a loopback hub, its empty cache, and the requests that the hub gets.
fn served_model() -> (Model, TempDir, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (cache, (log, requests)) = (TempDir::new().unwrap(), channel());
    let hub = Hub { endpoint: endpoint.clone(), cache: cache.path().to_owned(), token: None, offline: false };
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().remove(0);
            let (head, body) = answer(request.split(' ').nth(1).unwrap(), &endpoint);
            let body = if request.starts_with("HEAD") { "" } else { body };
            let _ = log.send(request);
            let _ =
                stream.write_all(format!("HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}").as_bytes());
        }
    });
    (Model { name: "org/tiny".to_owned(), hub: Some(hub) }, cache, requests)
}

#[test]
fn downloads_take_pythons_layout_and_happen_once() {
    let (model, cache, requests) = served_model();
    let root = cache.path().join("models--org--tiny");
    assert_eq!(model.file("config.json").unwrap(), root.join("snapshots/c0/config.json"));
    assert_eq!(model.weights().unwrap(), root.join("snapshots/c0/model.safetensors.index.json"));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), "c0");
    let part = root.join("snapshots/c0/part.safetensors");
    assert_eq!(fs::read_link(&part).unwrap().to_str(), Some("../../blobs/e3"));
    assert_eq!(fs::read_to_string(&part).unwrap(), "weights");
    assert_eq!(requests.try_iter().filter(|request| request.contains("/resolve/c0/part")).count(), 2);

    model.file("config.json").unwrap();
    model.weights().unwrap();
    assert_eq!(requests.try_iter().count(), 0);
}

#[test]
fn a_download_cut_short_leaves_no_file() {
    let (model, cache, _requests) = served_model();
    assert!(format!("{:#}", model.file("cut").unwrap_err()).contains("broke off"));
    assert_eq!(fs::read_dir(cache.path().join("models--org--tiny/blobs")).unwrap().count(), 0);
}

#[test]
fn errors_name_the_cause() {
    let (mut model, cache, _requests) = served_model();
    let error = |model: &Model, file| format!("{:#}", model.file(file).unwrap_err());
    assert!(error(&model, "gated").contains("HF_TOKEN"));
    assert!(error(&model, "absent").contains("the hub has no absent"));
    assert!(error(&model, "../outside").contains("not a plain file name"));
    model.hub.as_mut().unwrap().offline = true;
    assert!(error(&model, "config.json").contains("HF_HUB_OFFLINE"));
    assert!(error(&Model::find(cache.path().to_str().unwrap()).unwrap(), "absent").contains("has no absent"));
    assert!(Model::find("./no/such/folder").is_err());
}
