//! Long seeded runs. `COC_SOAK_CALLS`, `COC_SOAK_KILLS` and `COC_SOAK_SEED` make them longer or other.

use std::time::{Duration, Instant};
use std::{fs, thread};

use coc_conformance::case::Case;
use coc_conformance::suite::{CaseSize, random_case};
use coc_conformance::{HostTensor, PACKED, Staged, Tolerance, run_case};
use coc_core::Role;
use coc_ops::{Context, DType, Linear, Op, Reduction, Result, Tensor};

use crate::call_op::call_op;
use crate::footprint::Footprint;
use crate::job::{Job, NEVER, Process, checked_sum, join, pause, say, setting};

const SIZE: usize = 4;
/// Elements that take several rounds of shared memory.
const LONG_SUM: usize = 300_000;

fn seed() -> u64 {
    setting("COC_SOAK_SEED").unwrap_or(1) as u64
}

/// A case whose outputs were found right. Every later run must give the same bits.
struct Proven {
    case: Case,
    input: Staged,
    weight: Staged,
    /// The output, then v2's second: what it must hold, where it goes, and its poison.
    outputs: Vec<(HostTensor, Tensor, HostTensor)>,
}

impl Proven {
    fn new(ctx: &Context, case: Case, margin: usize) -> Result<Self> {
        let (got, expected) = (run_case(ctx, &case, PACKED.map(|_| margin))?, case.reference(ctx.rank()));
        let promised = Tolerance::promised(case.dtype(), Reduction::Exact, expected.scale);
        let tolerance = if case.exact { Tolerance::NONE } else { promised };
        assert_eq!(tolerance.check(got.output(), |at| expected.output()[at]), (0, None), "{}", case.op);
        if let Some(gathered) = &got.results[Role::Gathered] {
            let values = &expected.results[Role::Gathered].as_ref().unwrap().values;
            assert_eq!(Tolerance::NONE.check(gathered, |at| values[at]), (0, None));
        }
        let output = |right: HostTensor| {
            let poison = HostTensor::from_fn(case.dtype(), right.extents(), |_, _| f32::NAN);
            Ok((right, poison.upload(ctx)?, poison))
        };
        let outputs = got.results.0.into_iter().flatten().map(output).collect::<Result<_>>()?;
        let own = &case.ranks[ctx.rank()];
        let (input, weight) =
            (Staged::input(ctx, own.input(), margin)?, Staged::input(ctx, own.weight(), margin)?);
        Ok(Self { case, input, weight, outputs })
    }

    fn run(&mut self, ctx: &Context) -> Result<()> {
        let Self { case, input, weight, outputs } = self;
        let linear = Linear::new(weight.view()?, case.layout)
            .activation(case.activation)
            .uneven(case.options().uneven);
        let bias = case.ranks[ctx.rank()].operands[Role::Bias].as_ref().map(HostTensor::view).transpose()?;
        let linear = bias.map_or(linear, |bias| linear.bias(bias));
        outputs.iter_mut().try_for_each(|(_, tensor, poison)| ctx.copy(poison.view()?, tensor))?;
        let mut views = outputs.iter_mut().map(|(_, tensor, _)| tensor.view_mut());
        call_op(ctx, (case.op, case.grid), input.view()?, &linear, views.next().unwrap(), views.next())?;
        for (right, tensor, _) in outputs {
            assert_eq!(HostTensor::download(ctx, tensor.view())?, *right, "{}", case.op);
        }
        Ok(())
    }
}

/// Calls of all kinds, drawn alike on all ranks.
struct Mix {
    rng: fastrand::Rng,
    cases: Vec<Proven>,
}

impl Mix {
    fn new(ctx: &Context, cases: usize) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(seed());
        let case = |index: usize| {
            let extents =
                CaseSize { m: rng.usize(..24), k: rng.usize(..24), n: rng.usize(..40), uneven: rng.bool() };
            let (op, dtype) =
                (Op::FUSED[index % Op::FUSED.len()], DType::FLOATS[rng.usize(..DType::FLOATS.len())]);
            let (integers, margin) = (rng.bool(), rng.usize(..2));
            Proven::new(ctx, random_case(&mut rng, op, dtype, SIZE, extents, integers), margin)
        };
        Ok(Self { cases: (0..cases).map(case).collect::<Result<_>>()?, rng })
    }

    /// The first calls take each case, and each other kind, once. Panics on a wrong element.
    fn call(&mut self, ctx: &Context, number: usize) -> Result<()> {
        let kinds = self.kinds();
        let kind = if number < kinds { number } else { self.rng.usize(..kinds) };
        match kind.checked_sub(self.cases.len()) {
            None => self.cases[kind].run(ctx),
            Some(0) => checked_sum(&ctx.split(ctx.rank() % 2, 0)?, number, 7),
            Some(1) => checked_sum(ctx, number, LONG_SUM),
            Some(2) => ctx.barrier(),
            Some(3) => {
                let bytes_of = |rank: usize| number.to_le_bytes().repeat(rank);
                assert_eq!(ctx.all_gather_bytes(&bytes_of(ctx.rank()))?, [0, 1, 2, 3].map(bytes_of));
                Ok(())
            }
            Some(other) => checked_sum(ctx, number, 1 << other),
        }
    }

    fn kinds(&self) -> usize {
        self.cases.len() + 12
    }
}

#[test]
fn mixed_calls_stay_right_and_nothing_grows() {
    let job = Job::new(|| {
        let (ctx, calls) = (join(NEVER)?, setting("COC_SOAK_CALLS").unwrap_or(2000));
        let mut mix = Mix::new(&ctx, 240)?;
        let warm_up = mix.kinds();
        (0..warm_up).try_for_each(|number| mix.call(&ctx, number))?;
        let before = Footprint::now();
        for number in warm_up..warm_up + calls {
            mix.call(&ctx, number)?;
            if number % 5000 == 0 {
                say("busy");
            }
        }
        assert_eq!(Footprint::now(), before);
        say(format_args!("{calls} calls right; before and after: {before:?}"));
        Ok(())
    });
    for rank in job.start_all(SIZE) {
        let line = std::iter::repeat_with(|| rank.hear()).find(|line| line != "busy").unwrap();
        assert!(line.contains("calls right"), "{line}");
        println!("{line}");
    }
}

#[test]
fn kills_at_random_moments_never_hang_or_give_a_wrong_result() {
    /// A rank that is killed before it has shown itself can only be missed.
    const SET_UP_TIMEOUT: Duration = Duration::from_secs(1);
    let job = Job::new(|| {
        pause();
        let ctx = join(if setting("EARLY") == Some(1) { SET_UP_TIMEOUT } else { NEVER })?;
        let mut mix = Mix::new(&ctx, 12)?;
        if setting("EARLY") == Some(0) {
            say("joined");
        }
        (0..).try_for_each(|number| mix.call(&ctx, number))
    });
    let (mut rng, kills) = (fastrand::Rng::with_seed(seed()), setting("COC_SOAK_KILLS").unwrap_or(20));
    let mut delays = Vec::new();
    for kill in 0..kills {
        let (is_early, victim) = (kill % 5 == 0, rng.usize(..SIZE));
        let start = |rank| {
            let mut command = job.command(rank, SIZE);
            command.env("EARLY", u8::from(is_early).to_string()).env("COC_SOAK_SEED", kill.to_string());
            if kill % 2 == 1 && !is_early {
                command.env("COC_RENDEZVOUS_DIR", job.folder());
            }
            Process::start(command.env("TMPDIR", job.folder()).current_dir(job.folder()))
        };
        let mut ranks: Vec<_> = (0..SIZE).map(start).collect();
        ranks.iter().for_each(|rank| rank.expect(&["paused"]));
        ranks.iter_mut().for_each(Process::resume);
        if !is_early {
            ranks.iter().for_each(|rank| rank.expect(&["joined"]));
        }
        thread::sleep(Duration::from_micros(rng.u64(..if is_early { 4_000 } else { 60_000 })));
        let killed = Instant::now();
        ranks.remove(victim).kill();
        // A rank that got a wrong element has panicked, and says nothing.
        let errors: Vec<_> = ranks.iter().map(Process::hear).collect();
        if !is_early {
            delays.push(killed.elapsed());
            assert!(errors.iter().all(|error| error.contains(" died")), "kill {kill}: {errors:?}");
        }
        assert!(
            errors.iter().all(|error| error.contains("rank") && error != "ok"),
            "kill {kill}: {errors:?}"
        );
        assert!(ranks.iter_mut().all(Process::succeeds));
        assert_eq!(fs::read_dir(job.folder()).unwrap().count(), 0, "kill {kill} left files");
    }
    delays.sort();
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!(
        "{kills} kills; all survivors of a running domain had reported after {median:.0?} (median), {longest:.0?} (most)"
    );
    assert!(setting("COC_SOAK_KILLS").is_none() || longest < Duration::from_secs(1));
}
