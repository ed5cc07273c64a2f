use std::collections::BTreeSet;

use serde_json::json;

use crate::decoding::Decoding;

/// Two whole vectors, and a rest.
const TOKENS: usize = 37;

#[test]
fn the_first_of_the_largest_logits_wins_wherever_it_lies() {
    let decoding = Decoding::parse(&json!({})).unwrap();
    for first in 0..TOKENS {
        for second in first..TOKENS {
            let mut logits = vec![-3.0; TOKENS];
            (logits[first], logits[second]) = (-2.0, -2.0);
            assert_eq!(decoding.choose(logits, &BTreeSet::from([first as u32])).unwrap(), first as u32);
        }
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut logits = vec![0.0; TOKENS];
            logits[first] = bad;
            let error = decoding.choose(logits, &BTreeSet::new()).unwrap_err().to_string();
            assert!(error.contains(&format!("a logit is {bad}")), "{error}");
        }
    }
}

#[test]
fn the_penalty_lowers_the_logits_of_seen_tokens_whatever_their_sign() {
    let (decoding, seen) = (Decoding::parse(&json!({"repetition_penalty": 2})).unwrap(), BTreeSet::from([0]));
    for (logits, expected) in [([3.0, 2.0], 1), ([5.0, 2.0], 0), ([-2.0, -3.0], 1), ([-1.0, -3.0], 0)] {
        assert_eq!(decoding.choose(logits.into(), &seen).unwrap(), expected, "{logits:?}");
    }
}
