//! Picks few samples that still hold every pair of features.

/// The most values that a feature has.
const VALUES: usize = 8;

/// Some of `pool`, among which every pair of values occurs that occurs in all of it. `features` gives a sample's
/// values, each below 8. A sample that `is_hollow` computes nothing, so only its pairs with the first feature count.
pub(super) fn covering_pairs<T, const N: usize>(
    pool: Vec<T>,
    features: impl Fn(&T) -> [usize; N],
    is_hollow: impl Fn(&T) -> bool,
) -> Vec<T> {
    let pairs_of = |sample: &T| {
        let values = features(sample);
        let slot = |feature: usize| feature * VALUES + values[feature];
        let firsts = 0..if is_hollow(sample) { 1 } else { N };
        Vec::from_iter(
            firsts.flat_map(|one| (one + 1..N).map(move |other| slot(one) * N * VALUES + slot(other))),
        )
    };
    let mut pool = Vec::from_iter(pool.into_iter().map(|sample| (pairs_of(&sample), sample)));
    let (mut is_covered, mut picked) = (vec![false; (N * VALUES).pow(2)], Vec::new());
    while let Some(best) = (0..pool.len()).max_by_key(|&index| pool[index].0.len()) {
        let (pairs, sample) = pool.swap_remove(best);
        pairs.into_iter().for_each(|pair| is_covered[pair] = true);
        picked.push(sample);
        pool.retain_mut(|(pairs, _)| {
            pairs.retain(|&pair| !is_covered[pair]);
            !pairs.is_empty()
        });
    }
    picked
}
