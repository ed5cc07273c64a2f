use coc_ops::layers::Heads;

use crate::ranks::assert_refused;

#[test]
fn each_query_head_is_on_one_rank_with_just_the_kv_heads_that_it_reads() {
    for (kv, group, ranks) in
        (1..5).flat_map(|kv| (1..5).flat_map(move |group| (1..20).map(move |n| (kv, group, n))))
    {
        let (whole, mut next) = (Heads::new(kv * group, kv, 8).unwrap(), 0);
        for own in (0..ranks).map(|rank| whole.shard(ranks, rank)) {
            assert_eq!(std::mem::replace(&mut next, own.query().end), own.query().start);
            assert!(own.query().len() <= (kv * group).div_ceil(ranks));
            let mut read = Vec::from_iter(own.query().map(|head| head / group));
            assert!((0..read.len()).all(|local| own.kv().start + own.kv_of(local) == read[local]));
            read.dedup();
            assert_eq!(read, Vec::from_iter(own.kv()));
        }
        assert_eq!(next, kv * group);
    }
}

#[test]
fn impossible_heads_are_refused() {
    for (query, kv, dim) in [(9, 2, 8), (0, 1, 8), (4, 0, 8), (4, 2, 0)] {
        assert_refused(Heads::new(query, kv, dim), "must divide");
    }
    assert_refused(Heads::new(usize::MAX, 1, 2), "exceed");
}
