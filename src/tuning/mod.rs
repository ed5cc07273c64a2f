//! The plans that timing has shown to be best, and how all ranks come to hold the same ones.

mod cache;
mod key;
mod proof;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::hash::BuildHasher;
use std::path::PathBuf;
use std::sync::OnceLock;

use coc_core::{Link, PlanConfig, Problem, Strategy, all_gather};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Backend, Device, Result, WeightLayout};
use cache::Cache;
pub(crate) use key::most_rows_sharing_its_plan;
use key::{Key, key_buffer, sizes_up_to};
pub(crate) use proof::{Finding, Outcome, Proof};

/// No backend offers nearly as many, so a larger count in a file is damage.
const MAX_CHUNKS: usize = 1 << 16;
/// The strategy of a stored entry that leaves the plan open.
const DEFAULT: &str = "default";
const ANY_LAYOUT: &str = "any layout";
/// A plan must beat another by more than noise does.
pub(crate) const WORTHWHILE: f64 = 0.97;

/// What [`Context::tune`](crate::Context::tune) found. Times are the slowest rank's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// The plan that such calls now take, in words.
    pub plan: String,
    /// The seconds of one call on it.
    pub seconds: f64,
    /// The seconds of one call on the backend's default plan, or on the unfused one if that was wrong.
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

/// The tuned and the proven plans. Those of the communicating ops are the same on all ranks.
pub(crate) struct Tuned {
    configs: Mutex<HashMap<String, PlanConfig>>,
    proofs: Mutex<HashMap<String, Proof>>,
    /// A digest of all ranks' devices. A proof holds only where it was made.
    site: OnceLock<u64>,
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
    /// Those that the rank had before any binding, so that bound and unbound programs share their plans.
    pub cores: usize,
}

impl Machine {
    /// All that a timing depends on but the call: device, libraries and their versions.
    fn key(self) -> String {
        let info = self.backend.info().unwrap_or_default();
        let (device, threads) = match self.device {
            Device::Cuda(ordinal) | Device::Ascend(ordinal) => (info.devices.get(ordinal).cloned(), None),
            _ => (Some(coc_cpu_backend::describe(self.cores)), Some(format!("{} threads", self.threads))),
        };
        let own = format!("coc-ops {} for {}", env!("CARGO_PKG_VERSION"), env!("COC_BUILD_TARGET"));
        let parts = device.into_iter().chain(threads).chain([own]).chain(info.libraries);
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
        Ok(Self::new(configs, cache, machine, any_layout))
    }

    fn new(
        configs: HashMap<String, PlanConfig>,
        cache: Option<Cache>,
        machine: Machine,
        any_layout: bool,
    ) -> Self {
        let (proofs, site) = Default::default();
        Self {
            configs: Mutex::new(configs),
            proofs,
            site,
            key_buffer: key_buffer(),
            cache,
            machine,
            any_layout,
        }
    }

    /// `None` leaves it to the backend.
    pub fn get(&self, problem: &Problem, link: &dyn Link) -> Option<PlanConfig> {
        let proven = || self.with_proof(problem, link, |proof| proof.plan(problem.extents().0)).flatten();
        self.tuned(problem, link).or_else(proven)
    }

    /// Why `get` gives what it does.
    pub fn reason(&self, problem: &Problem, link: &dyn Link) -> String {
        if self.tuned(problem, link).is_some() {
            return "tuned: no plan was clearly faster".to_owned();
        }
        let rows = problem.extents().0;
        let proven = self.with_proof(problem, link, |proof| proof.plan(rows).map(|_| proof.reason(rows)));
        proven
            .flatten()
            .unwrap_or_else(|| "default: no other plan has proved faster for such a call".to_owned())
    }

    /// It may have been tuned on other devices, so it gives way if a proof on these found such a plan wrong.
    fn tuned(&self, problem: &Problem, link: &dyn Link) -> Option<PlanConfig> {
        let config = self.entry(problem, link)?;
        (self.with_proof(problem, link, |proof| proof.found_wrong(config.strategy)) != Some(true))
            .then_some(config)
    }

    fn entry(&self, problem: &Problem, link: &dyn Link) -> Option<PlanConfig> {
        let configs = self.configs.lock();
        let tuned_for = |&layout| {
            self.with_key(Key { problem, layout, link, any_rows: false }, |key| configs.get(key).copied())
        };
        (!configs.is_empty()).then(|| self.layouts(problem).iter().find_map(tuned_for)).flatten()
    }

    /// The tuned plans for `problem` at any M up to its own, with the most rows of each. The largest come first.
    pub fn tuned_up_to(&self, problem: &Problem, link: &dyn Link) -> Vec<(Problem, PlanConfig)> {
        let problems = sizes_up_to(problem).map(|rows| problem.with_rows(rows));
        problems.filter_map(|problem| Some((problem, self.tuned(&problem, link)?))).collect()
    }

    /// The layouts whose entries serve `problem`. New ones are made for the first.
    fn layouts(&self, problem: &Problem) -> &'static [&'static str] {
        match problem.layout() {
            _ if self.any_layout => &[ANY_LAYOUT, "nk", "kn"],
            WeightLayout::Kn => &["kn"],
            _ => &["nk"],
        }
    }

    fn key<'a>(&self, problem: &'a Problem, link: &'a dyn Link, any_rows: bool) -> Key<'a> {
        Key { problem, layout: self.layouts(problem)[0], link, any_rows }
    }

    fn with_key<T>(&self, key: Key, look_up: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let mut text = self.key_buffer.lock();
        text.clear();
        write!(text, "{key}").ok().and_then(|()| look_up(&text))
    }

    pub fn set(&self, problem: &Problem, link: &dyn Link, config: PlanConfig) {
        self.configs.lock().insert(self.key(problem, link, false).to_string(), config);
    }

    pub fn forget(&self, problem: &Problem, link: &dyn Link) {
        for &layout in self.layouts(problem) {
            self.configs.lock().remove(&Key { problem, layout, link, any_rows: false }.to_string());
        }
    }

    /// Returns the file, or why not.
    pub fn save(&self, problem: &Problem, link: &dyn Link, config: PlanConfig) -> Result<PathBuf, String> {
        self.store(&self.machine.key(), self.key(problem, link, false), json!(config))
    }

    /// It gives up well before the peers would take this rank for late.
    fn store(&self, machine: &str, key: Key, entry: Value) -> Result<PathBuf, String> {
        let saved = match &self.cache {
            Some(cache) => cache
                .insert(machine, &key.to_string(), entry, key.link.timeout() / 2)
                .map(|()| cache.file())
                .map_err(|error| {
                    format!("the tuned plan is not saved to the cache {}: {error}", cache.file().display())
                }),
            None => Err("the tuned plan is not saved: there is no cache folder; set COC_CACHE_DIR".into()),
        };
        saved.inspect_err(|reason| tracing::warn!("{reason}"))
    }
}

/// Proofs. The cache's are read by a reservation, since their plans need setting up.
impl Tuned {
    fn with_proof<T>(&self, problem: &Problem, link: &dyn Link, read: impl FnOnce(&Proof) -> T) -> Option<T> {
        let proofs = Some(self.proofs.lock()).filter(|proofs| !proofs.is_empty())?;
        self.with_key(self.key(problem, link, true), |key| proofs.get(key).map(read))
    }

    pub fn proof(&self, problem: &Problem, link: &dyn Link) -> Option<Proof> {
        self.with_proof(problem, link, Proof::clone)
    }

    pub fn set_proof(&self, problem: &Problem, link: &dyn Link, proof: Proof) {
        self.proofs.lock().insert(self.key(problem, link, true).to_string(), proof);
    }

    pub fn set_site(&self, of_each_rank: &[String]) {
        self.site.get_or_init(|| rustc_hash::FxBuildHasher.hash_one(of_each_rank));
    }

    fn site_key(&self) -> Option<String> {
        Some(format!("{}; site {:016x}", self.machine.key(), self.site.get()?))
    }

    pub fn stored_proof(&self, problem: &Problem, link: &dyn Link) -> Option<String> {
        let machines = self.cache.as_ref()?.read();
        Some(machines.get(&self.site_key()?)?.get(&self.key(problem, link, true).to_string())?.to_string())
    }

    /// Failing to is a warning.
    pub fn save_proof(&self, problem: &Problem, link: &dyn Link, proof: &Proof) {
        self.site_key().map(|site| self.store(&site, self.key(problem, link, true), proof.entry()));
    }
}

impl Clone for Tuned {
    /// A split's ranks may tune apart from the others, so it gets a table of its own. It is another site too.
    fn clone(&self) -> Self {
        Self::new(self.configs.lock().clone(), self.cache.clone(), self.machine, self.any_layout)
    }
}

fn is_sound(config: &PlanConfig) -> bool {
    match config.strategy {
        Strategy::Overlapped { chunks, .. } => (1..=MAX_CHUNKS).contains(&chunks),
        Strategy::Unfused | Strategy::Fused => true,
    }
}

/// Reads a machine's entries one by one, so that a damaged one spoils no other.
fn read_entries(entries: &BTreeMap<String, Value>) -> HashMap<String, PlanConfig> {
    let mut configs = HashMap::new();
    for (key, entry) in entries.iter().filter(|(_, entry)| entry["strategy"] != DEFAULT) {
        match PlanConfig::deserialize(entry).ok().filter(is_sound) {
            Some(config) => _ = configs.insert(key.clone(), config),
            None => tracing::warn!("ignoring the damaged tuning entry {key:?}: {entry}"),
        }
    }
    configs
}

/// A plan in words.
pub(crate) fn describe(config: Option<PlanConfig>) -> String {
    let Some(PlanConfig { strategy, algorithm }) = config else { return "the default".to_owned() };
    match strategy {
        Strategy::Unfused => format!("unfused, algorithm {algorithm}"),
        Strategy::Fused => format!("fused, algorithm {algorithm}"),
        Strategy::Overlapped { chunks, window, one_stream } => {
            let window = if window { " through a window" } else { "" };
            let streams = if one_stream { ", one matmul stream" } else { "" };
            format!("overlapped in {chunks} chunks{window}{streams}, algorithm {algorithm}")
        }
    }
}
