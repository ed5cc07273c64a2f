//! The plans that timing has shown to be best, and how all ranks come to hold the same ones.

mod cache;
mod key;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::path::PathBuf;

use coc_core::{Link, PlanConfig, Problem, Strategy, all_gather};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Backend, Device, Result};
use cache::Cache;
use key::{Key, key_buffer};

/// No backend offers nearly as many, so a larger count in a file is damage.
const MAX_CHUNKS: usize = 1 << 16;
/// The strategy of an entry that leaves the plan to the cost model.
const COST_MODEL: &str = "default";
const ANY_LAYOUT: &str = "any layout";

/// What [`Context::tune`](crate::Context::tune) found. Times are the slowest rank's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The plan that such calls now take, in words.
    pub plan: String,
    /// The seconds of one call on it.
    pub seconds: f64,
    /// The seconds of one call on the cost model's plan.
    pub default_seconds: f64,
    /// The plans that were timed.
    pub candidates: usize,
    /// Those, in words, that were left out because their result was wrong.
    pub rejected: Vec<String>,
    /// The cache file, on the rank that saved the plan there. Failing to is a warning, not an error.
    pub saved_to: Option<PathBuf>,
    /// Why the plan could not be saved, on all ranks that tuned. It is used all the same.
    pub save_error: Option<String>,
}

/// The tuned plans. Those of the communicating ops are the same on all ranks.
pub(crate) struct Tuned {
    configs: Mutex<HashMap<String, PlanConfig>>,
    /// Room for a key. A call with counts looks its plan up each time, and must not allocate.
    key_buffer: Mutex<String>,
    cache: Option<Cache>,
    machine: Machine,
    /// The ranks may store their weights differently, so no plan may depend on this rank's layout.
    pub any_layout: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Machine {
    pub backend: Backend,
    pub device: Device,
    pub threads: usize,
}

impl Machine {
    /// All that a timing depends on but the call: device, libraries and their versions.
    fn key(self) -> String {
        let info = self.backend.info().unwrap_or_default();
        let (ordinal, threads) = match self.device {
            Device::Cuda(ordinal) | Device::Ascend(ordinal) => (ordinal, None),
            _ => (0, Some(format!("{} threads", self.threads))),
        };
        let own = format!("coc-ops {} for {}", env!("CARGO_PKG_VERSION"), env!("COC_BUILD_TARGET"));
        let parts =
            info.devices.get(ordinal).cloned().into_iter().chain(threads).chain([own]).chain(info.libraries);
        parts.collect::<Vec<_>>().join("; ")
    }
}

impl Tuned {
    /// Collective. Rank 0's cache serves all ranks, so that no call ever has to negotiate its plan.
    pub fn load(
        link: &dyn Link,
        machine: Machine,
        folder: Option<PathBuf>,
        any_layout: bool,
    ) -> Result<Self> {
        let cache = Cache::find(folder);
        let stored = cache.as_ref().filter(|_| link.rank() == 0).map(Cache::read).unwrap_or_default();
        let own = (!stored.is_empty()).then(|| stored.get(&machine.key())).flatten();
        // The entries travel as JSON, since a `PlanConfig` has the file's layout and no other.
        let shared = all_gather(link, &json!(own.map(read_entries)).to_string())?;
        let configs = serde_json::from_str(&shared[0]).unwrap_or_default();
        Ok(Self { configs: Mutex::new(configs), key_buffer: key_buffer(), cache, machine, any_layout })
    }

    /// `None` leaves it to the cost model.
    pub fn get(&self, problem: &Problem, link: &dyn Link) -> Option<PlanConfig> {
        let configs = self.configs.lock();
        let layouts: &[&str] =
            if self.any_layout { &[ANY_LAYOUT, "nk", "kn"] } else { &[problem.layout().name()] };
        let tuned_for = |&layout: &&str| {
            let mut key = self.key_buffer.lock();
            key.clear();
            write!(key, "{}", Key { problem, layout, link }).ok()?;
            configs.get(&*key).copied()
        };
        (!configs.is_empty()).then(|| layouts.iter().find_map(tuned_for)).flatten()
    }

    fn key(&self, problem: &Problem, link: &dyn Link) -> String {
        let layout = if self.any_layout { ANY_LAYOUT } else { problem.layout().name() };
        Key { problem, layout, link }.to_string()
    }

    pub fn set(&self, problem: &Problem, link: &dyn Link, config: Option<PlanConfig>) {
        match config {
            Some(config) => self.configs.lock().insert(self.key(problem, link), config),
            None => self.configs.lock().remove(&self.key(problem, link)),
        };
    }

    /// Returns the file, or why not. It gives up well before the peers would take this rank for late.
    pub fn save(
        &self,
        problem: &Problem,
        link: &dyn Link,
        config: Option<PlanConfig>,
    ) -> Result<PathBuf, String> {
        let entry = config.map_or_else(|| json!({ "strategy": COST_MODEL }), |config| json!(config));
        let saved = match &self.cache {
            Some(cache) => cache
                .insert(&self.machine.key(), &self.key(problem, link), entry, link.timeout() / 2)
                .map(|()| cache.file())
                .map_err(|error| {
                    format!("the tuned plan is not saved to the cache {}: {error}", cache.file().display())
                }),
            None => Err("the tuned plan is not saved: there is no cache folder; set COC_CACHE_DIR".into()),
        };
        saved.inspect_err(|reason| tracing::warn!("{reason}"))
    }
}

impl Clone for Tuned {
    /// A split's ranks may tune apart from the others, so it gets a table of its own.
    fn clone(&self) -> Self {
        Self {
            configs: Mutex::new(self.configs.lock().clone()),
            key_buffer: key_buffer(),
            cache: self.cache.clone(),
            ..*self
        }
    }
}

/// Reads a machine's entries one by one, so that a damaged one spoils no other.
fn read_entries(entries: &BTreeMap<String, Value>) -> HashMap<String, PlanConfig> {
    let is_sound = |config: &PlanConfig| match config.strategy {
        Strategy::Overlapped { chunks } => (1..=MAX_CHUNKS).contains(&chunks),
        Strategy::Unfused | Strategy::Fused => true,
    };
    let mut configs = HashMap::new();
    for (key, entry) in entries.iter().filter(|(_, entry)| entry["strategy"] != COST_MODEL) {
        match PlanConfig::deserialize(entry).ok().filter(is_sound) {
            Some(config) => _ = configs.insert(key.clone(), config),
            None => tracing::warn!("ignoring the damaged tuning entry {key:?}: {entry}"),
        }
    }
    configs
}

/// A plan in words.
pub(crate) fn describe(config: Option<PlanConfig>) -> String {
    let Some(PlanConfig { strategy, algorithm }) = config else { return "the cost model's".to_owned() };
    match strategy {
        Strategy::Unfused => format!("unfused, algorithm {algorithm}"),
        Strategy::Fused => format!("fused, algorithm {algorithm}"),
        Strategy::Overlapped { chunks } => format!("overlapped in {chunks} chunks, algorithm {algorithm}"),
    }
}
