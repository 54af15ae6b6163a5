//! Allocation throughput: tensors beside plain tch, the bare pool beside other allocators, scopes.
#![allow(missing_docs)]

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use torcharena::{Device, Kind, scope, tch};
use torcharena_core::pool::bare;

const SIZES: [usize; 7] = [64, 1 << 10, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20];
const ALIGNMENT: usize = 64;

type Contender = (&'static str, fn(bytes: usize, rounds: u64));

/// The time until the last of `threads` threads has done `rounds` rounds.
fn timed(threads: usize, work: impl Fn() + Sync) -> Duration {
    let start = Instant::now();
    thread::scope(|others| {
        for _ in 1..threads {
            others.spawn(&work);
        }
        work();
    });
    start.elapsed()
}

fn compare(criterion: &mut Criterion, name: &str, contenders: &[Contender]) {
    for threads in [1, 2] {
        let mut group = criterion.benchmark_group(format!("{name}/{threads} thread"));
        group.throughput(Throughput::Elements(threads as u64));
        for (bytes, (name, run)) in
            SIZES.into_iter().flat_map(|it| contenders.iter().map(move |by| (it, by)))
        {
            group.bench_function(BenchmarkId::new(*name, bytes), |bencher| {
                bencher.iter_custom(|rounds| timed(threads, || run(bytes, rounds)));
            });
        }
    }
}

/// Writes to each page, as any use of a tensor would.
fn touch(tensor: &tch::Tensor, bytes: usize) {
    let start = tensor.data_ptr().cast::<u8>();
    for offset in (0..bytes).step_by(4096) {
        // SAFETY: the tensor has this many bytes.
        unsafe { start.add(offset).write_volatile(1) };
    }
}

fn tensors(criterion: &mut Criterion) {
    let plain: Contender = ("tch", |bytes, rounds| {
        for _ in 0..rounds {
            touch(
                &tch::Tensor::f_empty([bytes as i64 / 4], (Kind::Float, Device::Cpu)).unwrap(),
                bytes,
            );
        }
    });
    let scoped: Contender = ("scope", |bytes, rounds| {
        let round = |s: &torcharena::Scope| {
            // `Scope::empty` would also initialise it.
            let raw = tch::Tensor::f_empty([bytes as i64 / 4], (Kind::Float, Device::Cpu))?;
            let tensor = s.adopt(raw);
            // SAFETY: `touch` keeps no alias and no pointer.
            touch(unsafe { tensor.raw() }, bytes);
            Ok(())
        };
        scope(|s| (0..rounds).try_for_each(|_| round(s))).unwrap();
    });
    compare(criterion, "create-touch-drop", &[plain, scoped]);
    if std::env::args().any(|argument| argument == "--bench") {
        print_paired_ratios(plain, scoped);
    }
}

/// Criterion times one row after another, and a shared machine changes speed in between.
fn print_paired_ratios((_, plain): Contender, (_, scoped): Contender) {
    const PAIRS: usize = 41;
    for (threads, bytes) in [1, 2].into_iter().flat_map(|it| SIZES.map(|bytes| (it, bytes))) {
        let rounds = if bytes < 64 << 20 { ((4 << 30) / bytes as u64).min(10_000) } else { 2 };
        let time = |run: fn(usize, u64)| timed(threads, || run(bytes, rounds)).as_secs_f64();
        let mut ratios = [(); PAIRS].map(|()| time(plain) / time(scoped));
        ratios.sort_by(f64::total_cmp);
        let median = ratios[PAIRS / 2];
        println!(
            "paired, {threads} thread, {bytes} B: a scope is {median:.2} times as fast as tch"
        );
    }
}

macro_rules! allocator {
    ($name:literal, |$bytes:ident| $allocate:expr, |$block:ident| $free:expr) => {
        ($name, |$bytes, rounds| {
            for _ in 0..rounds {
                let $bytes = black_box($bytes);
                // SAFETY: each block is freed once, by the allocator that made it.
                unsafe {
                    let $block = black_box($allocate);
                    $free;
                }
            }
        })
    };
}

fn allocators(criterion: &mut Criterion) {
    use {libmimalloc_sys as mi, tikv_jemalloc_sys as je};
    let contenders: [Contender; 4] = [
        allocator!("pool", |bytes| bare::allocate(bytes).unwrap(), |block| bare::free(
            block, bytes
        )),
        allocator!("system", |bytes| libc::aligned_alloc(ALIGNMENT, bytes), |block| libc::free(
            block
        )),
        allocator!("mimalloc", |bytes| mi::mi_malloc_aligned(bytes, ALIGNMENT), |block| {
            mi::mi_free(block)
        }),
        allocator!("jemalloc", |bytes| je::mallocx(bytes, je::MALLOCX_ALIGN(ALIGNMENT)), |block| {
            je::free(block)
        }),
    ];
    compare(criterion, "allocate-free", &contenders);
}

fn scopes(criterion: &mut Criterion) {
    criterion.bench_function("enter-exit/scope", |bencher| bencher.iter(|| scope(|_| Ok(()))));
    criterion.bench_function("enter-exit/nested", |bencher| {
        let outcome = scope(|s| {
            bencher.iter(|| s.nested(|_| Ok(())));
            Ok(())
        });
        outcome.unwrap();
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(150))
        .measurement_time(Duration::from_millis(600))
        .nresamples(5000);
    targets = tensors, allocators, scopes
}
criterion_main!(benches);
