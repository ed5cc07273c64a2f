use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Child;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use serde_json::json;

use crate::checkpoint::{Checkpoint, PROMPT, error_of, weights};

#[track_caller]
fn assert_says(error: &str, cause: &str) {
    assert!(error.contains(cause) && !error.contains("panicked"), "expected {cause:?} in:\n{error}");
}

#[test]
fn what_it_cannot_run_is_refused_with_the_cause() {
    for (changes, cause) in [
        (json!({"model_type": "gpt2"}), "model type gpt2 is not supported"),
        (json!({"quantization_config": {"bits": 4}}), "quant_method is missing"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes is not supported"),
        (json!({"quantization_config": {"quant_method": "gptq", "bits": 3}}), "bits is 3"),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope is not supported"),
        (json!({"rope_scaling": {"rope_type": "llama3"}}), "no low_freq_factor"),
        (json!({"partial_rotary_factor": 0.5}), "partial rotation"),
        (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "for each type of layer"),
        (json!({"layer_types": ["full_attention"]}), "layer_types has 1 entries"),
        (json!({"layer_types": ["full_attention", "linear_attention"]}), "linear_attention in layer_types"),
        (json!({"layer_types": ["full_attention", "sliding_attention"]}), "no sliding_window in use"),
        (json!({"sliding_window": 8}), "sliding_window is not supported in this model past its 8"),
        (json!({"is_causal": false}), "is_causal"),
        (json!({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}), "per_layer_config"),
        (json!({"num_beams": 4}), "num_beams is 4"),
        (json!({"forced_eos_token_id": 0}), "forced_eos_token_id is 0"),
        (json!({"repetition_penalty": 0}), "repetition_penalty must be"),
        (json!({"hidden_act": "relu2"}), "relu2 is not supported"),
        (json!({"num_attention_heads": 0}), "num_attention_heads must be 1 to"),
        (json!({"num_key_value_heads": 4}), "do not divide"),
        (json!({"intermediate_size": 36}), "implies [48, 36]"),
        (json!({"num_hidden_layers": 3}), "no tensor \"model.layers.2."),
        (json!({"num_hidden_layers": 1}), "more than the 1 layers"),
        (json!({"vocab_size": 20}), "gives token 26"),
        (json!({"max_position_embeddings": 5}), "leave no room"),
    ] {
        assert_says(&Checkpoint::new(changes).error(&[]), cause);
    }
    let checkpoint = Checkpoint::new(json!({}));
    assert_says(&checkpoint.error(&["--world-size=7"]), "too few for 7 ranks");
    assert_says(&checkpoint.error(&["--prompt="]), "no tokens");
    assert_says(&checkpoint.error(&["--backend=ascend"]), "no tensors for the ascend backend");
}

#[test]
fn damaged_weights_give_an_error_and_no_tokens() {
    let (checkpoint, mut weights) = (Checkpoint::new(json!({})), weights());
    let norm = weights.get_mut("model.norm.weight").unwrap();
    *norm = (&*norm * f64::NAN).unwrap();
    checkpoint.write_weights(&weights);
    assert_says(&checkpoint.error(&[]), "a logit is NaN");

    let file = checkpoint.0.path().join("model.safetensors");
    fs::write(&file, &fs::read(&file).unwrap()[..10_000]).unwrap();
    assert_says(&checkpoint.error(&[]), "truncated");
    fs::remove_file(file).unwrap();
    assert_says(&checkpoint.error(&[]), "has no model.safetensors");
}

#[test]
fn a_launched_rank_that_lacks_the_model_tells_its_peer() {
    let [whole, broken] = [json!({}), json!({})].map(Checkpoint::new);
    fs::remove_file(broken.0.path().join("config.json")).unwrap();
    let ranks = [whole.launched(0, &whole), broken.launched(1, &whole)].map(|mut rank| rank.spawn().unwrap());
    for rank in ranks {
        let error = error_of(rank.wait_with_output().unwrap());
        assert_says(&error, "rank 1");
        assert_says(&error, "has no config.json");
    }
}

#[test]
fn it_runs_or_names_the_cause_whatever_it_inherits() {
    let checkpoint = Checkpoint::new(json!({}));
    let full_disk = || fs::File::options().write(true).open("/dev/full").unwrap();
    let ignore_children = || {
        // SAFETY: this installs no handler.
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        Ok(())
    };
    // SAFETY: the closure makes one system call.
    let output =
        unsafe { checkpoint.command(&[]).pre_exec(ignore_children).stderr(full_disk()).output() }.unwrap();
    assert!(output.status.success() && output.stdout.len() > PROMPT.len() + 12, "{output:?}");

    assert_says(&error_of(checkpoint.command(&[]).stdout(full_disk()).output().unwrap()), "No space left");

    let limit_files =
        || Ok(setrlimit(Resource::Fsize, Rlimit { current: Some(10 << 20), maximum: Some(10 << 20) })?);
    // SAFETY: the closure makes one system call.
    let output = unsafe { checkpoint.command(&[]).pre_exec(limit_files).output() }.unwrap();
    assert_says(&error_of(output), "ulimit -f");
}

/// Three ranks that have begun to decode and would go on for hours.
fn decoding(checkpoint: &Checkpoint) -> Child {
    let mut parent = checkpoint.command(&["--world-size=3", "--max-tokens=1000000"]).spawn().unwrap();
    parent.stdout.as_mut().unwrap().read_exact(&mut [0; PROMPT.len() + 1]).unwrap();
    parent
}

fn process_of_rank(parent: &Child, rank: usize) -> Pid {
    let is_it = |pid: &i32| {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        read("status").lines().any(|line| line == format!("PPid:\t{}", parent.id()))
            && read("environ").split('\0').any(|variable| variable == format!("RANK={rank}"))
    };
    let mut pids =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.find(is_it).and_then(Pid::from_raw).unwrap()
}

// In both of these the pipes close, and the wait ends, only when every rank has gone.

#[test]
fn the_death_of_a_rank_ends_all() {
    let checkpoint = Checkpoint::new(json!({}));
    for rank in [0, 2] {
        let parent = decoding(&checkpoint);
        kill_process(process_of_rank(&parent, rank), Signal::KILL).unwrap();
        let output = parent.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert_says(&String::from_utf8_lossy(&output.stderr), &format!("rank {rank} was ended by signal"));
    }
}

#[test]
fn no_rank_outlives_the_process_that_started_it() {
    let checkpoint = Checkpoint::new(json!({}));
    let mut parent = decoding(&checkpoint);
    parent.kill().unwrap();
    assert!(parent.wait_with_output().unwrap().stdout.len() < 100_000);
}
