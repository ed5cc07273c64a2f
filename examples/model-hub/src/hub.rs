//! Downloads into the cache, in `huggingface_hub`'s layout: `refs/main` names a commit, and
//! `snapshots/COMMIT/FILE` links to `blobs/ETAG`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result, bail, ensure};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::is_plain_path;

const MAX_REDIRECTS: u32 = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// A mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Hub {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let folder = |name| variable(name).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let home = home.context("there is no home folder for downloads: set HF_HOME")?;
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: folder("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
        })
    }

    /// The cached path of `file`, or `None` if the model has no such file.
    pub fn fetch(&self, model: &str, file: &str) -> Result<Option<PathBuf>> {
        ensure!(is_plain_path(file), "it is not a plain file name");
        let folder_name = format!("models--{}", model.replace('/', "--"));
        let root = self.cache.join(&folder_name);
        let entry = |kind: &str, commit: &str| root.join(kind).join(commit).join(file);

        // Once a commit is cached all files come from it, so that two revisions are never mixed.
        let pinned = fs::read_to_string(root.join("refs/main")).ok();
        let pinned = pinned.as_deref().map(str::trim).filter(|commit| is_plain_path(commit));
        if let Some(path) = pinned.map(|commit| entry("snapshots", commit)).filter(|path| path.is_file()) {
            return Ok(Some(path));
        }
        if self.offline || pinned.is_some_and(|commit| entry(".no_exist", commit).exists()) {
            return Ok(None);
        }

        let url = format!("{}/{model}/resolve/{}/{file}", self.endpoint, pinned.unwrap_or("main"));
        let head = self.head(&url)?;
        let commit = name_in(&head, "x-repo-commit");
        if head.status() == 404 {
            if let Some(commit) = commit {
                write_whole(&entry(".no_exist", commit), io::empty())?;
            }
            return Ok(None);
        }
        check_status(&head, &url)?;
        let etag = name_in(&head, "x-linked-etag").or(name_in(&head, "etag"));
        let (commit, etag) = commit.zip(etag).with_context(|| format!("{url} gives no commit or no etag"))?;

        // Of several processes that want the file, Python's included, only the first downloads it.
        let lock_path = self.cache.join(".locks").join(&folder_name).join(format!("{etag}.lock"));
        let lock = create(&lock_path)?;
        lock.lock()?;
        let blob = root.join("blobs").join(etag);
        if !blob.is_file() {
            // A stderr that cannot be written must not stop the download.
            let _ = writeln!(io::stderr(), "downloading {file} of {model}");
            let response = self.request(Method::GET, &url, MAX_REDIRECTS)?;
            check_status(&response, &url)?;
            write_whole(&blob, response.into_body().into_reader())?;
        }
        let path = entry("snapshots", commit);
        create_parent(&path)?;
        match symlink(format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1)), &path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error).with_context(|| format!("cannot link {}", path.display()));
            }
            _ => {}
        }
        if pinned.is_none() {
            write_whole(&root.join("refs/main"), commit.as_bytes())?;
        }
        Ok(Some(path))
    }

    /// Follows redirects within the hub only: the storage that it sends large files from knows no commits.
    fn head(&self, url: &str) -> Result<Response<Body>> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.request(Method::HEAD, &url, 0)?;
            match header(&response, "location").filter(|location| location.starts_with('/')) {
                Some(path) => url = url.split('/').take(3).collect::<Vec<_>>().join("/") + path,
                None => return Ok(response),
            }
        }
        bail!("{url} redirects without end")
    }

    fn request(&self, method: Method, url: &str, redirects: u32) -> Result<Response<Body>> {
        #[allow(deprecated, reason = "the successor, aws-lc, takes far longer to build")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(crypto);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(redirects)
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT));
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        config.build().new_agent().run(request.body(())?).with_context(|| format!("cannot reach {url}"))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A header's value, if it can serve as a file name.
fn name_in<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    let value = header(response, name)?.trim_start_matches("W/").trim_matches('"');
    is_plain_path(value).then_some(value)
}

fn check_status(response: &Response<Body>, url: &str) -> Result<()> {
    let status = response.status();
    match status.as_u16() {
        401 | 403 => bail!("{url} answers {status}: the name is wrong, or the model needs an HF_TOKEN"),
        400.. => bail!("{url} answers {status}"),
        _ => Ok(()),
    }
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))
}

fn create(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::create(path).with_context(|| format!("cannot create {}", path.display()))
}

/// Writes `path` whole or not at all.
fn write_whole(path: &Path, mut contents: impl io::Read) -> Result<()> {
    let partial = PathBuf::from(format!("{}.{}.incomplete", path.display(), process::id()));
    let mut file = create(&partial)?;
    let written = io::copy(&mut contents, &mut file).and_then(|_| fs::rename(&partial, path));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.with_context(|| format!("the copy to {} broke off", path.display()))
}
