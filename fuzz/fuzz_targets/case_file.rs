//! Any bytes as a case file. One that is accepted must be safe to ask about.

#![no_main]

use coc_conformance::case::Case;

fn examine(file: &[u8]) {
    let Ok((case, _)) = Case::parse(file, &[]) else { return };
    let is_small = |rank| <[usize; 3]>::from(case.extents(rank)).iter().all(|&extent| extent <= 16);
    let all_are_small = (0..case.ranks.len()).all(is_small);
    for rank in 0..case.ranks.len() {
        let (rows, cols) = case.output_extents(rank);
        if all_are_small {
            let expected = case.reference(rank);
            assert_eq!(expected.output().len(), rows * cols);
            // `coc run` indexes a file's values and the reference's scales and ties by the elements of each result.
            for (role, stored) in case.ranks[rank].expected.present() {
                assert_eq!(stored.values.len(), expected.values(role).len());
                for (index, &value) in stored.values.iter().enumerate() {
                    _ = (expected.scale_at(role, index), expected.nearest_beside(value, role, index, 0.0));
                }
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    examine(bytes);
    // A header that changes its length would otherwise never get past the length before it.
    if let Some(end) = bytes.windows(3).rposition(|window| window == b"]}}").filter(|&end| end > 8) {
        let data = bytes[end + 3..].iter().skip_while(|&&byte| byte == b' ');
        let header = &bytes[8..end + 3];
        examine(&Vec::from_iter(
            (header.len() as u64).to_le_bytes().iter().chain(header).chain(data).copied(),
        ));
    }
});
