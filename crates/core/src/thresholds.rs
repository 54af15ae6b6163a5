//! The numbers that were chosen, each with its reason. Those that a format or a layout dictates are
//! beside their code, and those of verdicts are in the package's `_report/thresholds.py`.

use std::ops::RangeInclusive;
use std::time::Duration;

// Leaks

/// Less than this is not worth a garbage collection or a warning.
pub const LEAK_BYTES: usize = 32 << 20;
/// Fewer passes of growth than this may be state that is still being set up.
pub const LEAK_PASSES: usize = 4;
/// The growth of the process that counts as one step, until a census has found nothing to report.
pub const GROWTH_STEP_BYTES: usize = 8 << 20;
/// Two censuses are compared, so that growth is told from what was there already.
pub const STEPS_TO_FIRST_CENSUS: usize = 5;
pub const STEPS_TO_SECOND_CENSUS: usize = 8;
/// Imports and caches grow in jumps, or ever more slowly. A leak's pace stays within this factor.
pub const MOST_UNEVEN_GROWTH: f64 = 4.0;
/// Reading the process's size costs as much as many passes, but late growth must still be seen.
pub const MOST_PASSES_UNSAMPLED: u64 = 1024;
/// Each birth that is listened to costs a walk of the stack, so listening ends by itself.
pub const MOST_BIRTHS_HEARD: u64 = 100_000;
/// Beyond this depth, as in a linked list, paths count as alike and their middle is left out.
pub const DEEPEST_HOLDER: usize = 16;
/// A namespace with more names than this is a collection.
pub const MOST_ATTRIBUTES: usize = 64;
/// A longer key would not leave a holder on one line.
pub const LONGEST_KEY: usize = 60;
/// A container with less than this of arrays and other objects is not followed.
pub const SMALLEST_PILE: usize = 1 << 20;

// The report of a job

/// NumPy serves smaller arrays from a cache, and a walk of the stack would cost more than they do.
pub const SMALLEST_NOTED_ARRAY: usize = 1 << 10;
/// A process reports again when it has grown by this share, so that a kill finds little untold.
pub const REPORTED_GROWTH_SHARE: usize = 32;
/// As often as the supervisor reads them.
pub const GAUGE_PERIOD: Duration = Duration::from_millis(50);
/// Smaller blocks hardly decide a peak that is worth advice.
pub const SMALLEST_TRACED: usize = 16 << 10;
/// Some steps of a large model, in half a megabyte.
pub const MOST_LIVES: usize = 8192;
/// A peak that is not this share above the last is no reason to trace it again.
pub const TRACED_PEAK_SHARE: usize = 100;

// Profiles and refusals

/// About as many points as a chart is wide.
pub const MOST_SAMPLES: usize = 512;
pub const MOST_INTERVALS: usize = 512;
/// About the time of the smallest operator.
pub const FIRST_INTERVAL: Duration = Duration::from_micros(4);
/// Beyond this many lines, the smallest of those with nothing alive join the unknown line.
pub const MOST_TRACKS: usize = 256;
/// The largest few lines are nearly always the cause.
pub const LINES_IN_A_REFUSAL: usize = 5;
/// With only a limit, a block is noted if it is this share of it, so small operations cost nothing.
pub const SMALLEST_NOTED_SHARE: usize = 1 << 14;
pub const SMALLEST_NOTED_BLOCK: usize = 1 << 10;
/// With `spill` and no limit, it is a device that runs out, and this block matters on any.
pub const ALWAYS_NOTED_BLOCK: usize = 1 << 20;
/// Of forward passes, this many changes of module are remembered, for this many threads.
pub const MOST_MODULE_CHANGES: usize = 1 << 15;
pub const MOST_PROFILED_THREADS: usize = 64;
/// A refusal's lines are kept until its error is read, and only so many threads fail at once.
pub const MOST_UNREAD_REFUSALS: usize = 16;
/// Deeper than this, a refusal finds its lines by a search, and allocations are spared the notes.
pub const MOST_LEDGERS: usize = 8;
/// A profile, a spiller or a leak check hears of all inside it, so depth multiplies their cost.
pub const DEEPEST_WATCHING: usize = 32;
/// Below this, a fraction of a byte was more likely meant as a share of memory, or as gigabytes.
pub const SMALLEST_ROUNDED_LIMIT: f64 = 1024.0;

// Releasing

/// How many frames a wrapper may put between a `with` and its arena.
pub const DEEPEST_WRAPPER: usize = 12;
/// An edit takes as long as freeing a graph does. One that takes longer is waiting for us.
pub const LONGEST_GRAPH_EDIT: Duration = Duration::from_secs(30);
/// Where more sources than this lead through one freed node, they share a junction. Otherwise the
/// outputs of an RNN's `n` steps would need `n * n` visits, and perhaps as many edges.
pub const MOST_GRAPH_SOURCES: usize = 8;
/// With no more open handles than this, searching them all is as quick as anything.
pub const FEW_HANDLES: usize = 8;
/// Closing less than this is not worth a walk through the heaps.
pub const WORTH_TRIMMING: usize = 1 << 20;
/// How many items the search for a closing model's variables may visit: at first, and for each
/// close. Beyond that it would cost more than it saves.
pub const NAME_SEARCH_ALLOWANCE: isize = 1 << 20;
pub const NAME_SEARCH_ALLOWANCE_PER_CLOSE: isize = 1 << 8;
/// Of containers inside containers. Deeper references are not counted.
pub const DEEPEST_NAME_SEARCH: usize = 8;
/// How many objects the search for a notebook's functions may visit: at first, and for each block.
/// A loop that stores a new function on each pass would otherwise cost a whole search each time.
pub const HELPER_SEARCH_ALLOWANCE: isize = 1 << 18;
pub const HELPER_SEARCH_ALLOWANCE_PER_BLOCK: isize = 256;
/// A program that compiles code as it runs has no end of it.
pub const MOST_KNOWN_CODE: usize = 4096;
/// Far more processor time than a few instructions take, with their cache misses and interrupts.
pub const ENOUGH_THREAD_TIME: Duration = Duration::from_micros(50);
/// A thread that gets no processor time for this long is not waited for.
pub const LONGEST_THREAD_WAIT: Duration = Duration::from_secs(2);
/// Without `/proc` there is no telling, so the others get a time slice.
pub const BLIND_THREAD_WAIT: Duration = Duration::from_millis(10);

// Accounts

/// A chain this short is not searched for closed links.
pub const SHORT_CHAIN: usize = 8;
/// Only this many of the innermost limits are asked whether they are tight, so depth costs nothing.
pub const MOST_TIGHT_LIMITS: usize = 64;
/// An empty tree that has grown beyond this many accounts gives its memory back.
pub const RETAINED_ACCOUNTS: usize = 1024;

// The pool

/// A page goes back at the second sweep after it was freed, unless the pool is busy.
pub const SWEEP_PERIOD: Duration = Duration::from_secs(1);
/// How many sweeps in a row a busy pool may put off, so that a long step keeps its pages.
pub const MOST_SWEEPS_PUT_OFF: u32 = 8;
/// How many freed spans stay uncoalesced, in the hope of a request for the same size.
pub const RECENT_SPANS: usize = 8;
/// How often the pool declines to grow before it reads the limit on address space again.
pub const DECLINES_TO_GROW: u32 = 1000;
/// Reservations double up to this size, so that little is stranded at their ends.
pub const LARGEST_RESERVATION: usize = 1 << 30;
/// Only its own thread can empty a cache, so each size class holds little.
pub const CACHED_BYTES_PER_CLASS: usize = 32 << 10;
/// Smaller spans are taken to be written in full, since asking costs a system call.
pub const SMALLEST_SPARSE_SPAN: usize = 16 << 20;
/// With more committed runs than this, none is split: the pages go back, but stay committed.
pub const MOST_COMMITTED_RUNS: usize = 2048;
/// A frame that was moved into may stay a mapping of its own, and the kernel limits those.
pub const MOST_MOVED_FRAMES: usize = 8192;

// Paging

/// Of what the container allows. The rest is for the kernel, and for files on their way to the
/// disk.
pub const AUTO_PERCENT: f64 = 90.0;
/// This share of a memory limit is kept free for growth that is only seen afterwards.
pub const MARGIN_SHARE: usize = 50;
pub const SMALLEST_MARGIN: usize = 8 << 20;
/// The smallest block that moves is this share of the limit, within these sizes. A page is the
/// unit.
pub const MOST_RESIDENT_BLOCKS: usize = 1 << 14;
pub const PAGED_BLOCK: RangeInclusive<usize> = 1 << 10..=128 << 10;
/// Each block may be a mapping, and the kernel allows 65,530 by default.
pub const MOST_BLOCKS: usize = 48_000;
/// Spare blocks may add this share to the most that was in use.
pub const SPARE_SHARE: usize = 8;
/// An operator's lists are brought in whole only if they take less than this share of the room.
pub const LIST_SHARE: usize = 4;
/// Writing ahead keeps this share of the room free, and reading ahead leaves this share of it.
pub const LEAD_SHARE: usize = 4;
pub const RESERVE_SHARE: usize = 16;
/// Reading looks ahead by operands that add up to this much of the room. Many are the same block.
pub const HORIZON_PERCENT: usize = 40;
/// Enough to keep a read and a write under way at once, and the disk's queue from running empty.
pub const PAGING_THREADS: usize = 3;
/// Copying from a mapped file makes this much resident at a time.
pub const LARGEST_WRITE: usize = 8 << 20;
/// The uses in a pass of a large model, twice over. Each takes 48 bytes.
pub const LOGGED_USES: usize = 1 << 17;
/// A pass may lack this many of the last one's uses, or add as many, and still be followed.
pub const FORECAST_SKIP: u64 = 16;
/// More kinds of use than a weight has in forward, backward and the optimizer.
pub const FORECAST_ANCHORS: usize = 16;
/// In bytes a second: several cores reading a mapped file that the kernel has cached. It sets how
/// often the watcher looks.
pub const FASTEST_GROWTH: usize = 128 << 30;
pub const WATCH_PERIOD: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(50);
/// An allocation measures the process again if the last figure is older than this.
pub const FRESH_MEASUREMENT: Duration = Duration::from_millis(2);
/// Growth by this share of the room may be blocks coming back by page faults, and is looked into.
pub const SURVEY_SHARE: usize = 16;
/// The job's processes are sampled this often, unless that would take more than this share of a
/// core.
pub const SAMPLE_PERIOD: Duration = Duration::from_millis(50);
pub const SAMPLE_COST_SHARE: u64 = 25;
/// A forked child copies the pages that it writes to, mostly at first, and only a sample shows
/// that.
pub const YOUNG_PROCESS: Duration = Duration::from_secs(1);
pub const YOUNG_SAMPLE_COST_SHARE: u64 = 3;
/// A member that has not reported for this long has been stopped, or runs another program.
pub const MEMBER_SILENCE: Duration = Duration::from_secs(2);
/// Most operators end within this time. One that does not may be waiting for ours.
pub const PATIENCE_FOR_THREADS: Duration = Duration::from_millis(500);
pub const PATIENCE_FOR_PROCESSES: Duration = Duration::from_secs(60);
/// While processes come and go the job looks larger than it is, so a refusal waits for a quiet moment.
pub const PATIENCE_FOR_TURNOVER: Duration = Duration::from_secs(5);
/// A smaller request to `malloc` fits in the margin.
pub const LARGE_MALLOC: usize = 2 << 20;
/// Room is kept for such a request this long: it may be filled late, and will likely come again.
pub const MALLOC_PROMISE: Duration = Duration::from_secs(2);
/// In bytes a second. `malloc` waits no longer than this disk would need.
pub const SLOWEST_DISK: usize = 50 << 20;
/// A full disk is not tried more often than this, until a write is needed.
pub const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
/// A loop's next pass comes within this time, and reuses the spare blocks and the file.
pub const IDLE_PAGER: Duration = Duration::from_secs(3);
/// A job that is still paging after this long says so. One that only loaded a checkpoint does not.
pub const LONG_RUN: Duration = Duration::from_secs(10);
/// A mapped data file keeps its pages until it has this much resident. The loader maps smaller ones
/// without our hearing of it.
pub const LEAST_MAPPED_DATA: usize = 1 << 20;
/// So many storages that cannot be adopted are remembered, as a model's NumPy weights might be.
pub const MOST_DECLINED: usize = 1024;
/// Working out the figure for `auto` reads many files, so arenas that spill share one for this long.
pub const FRESH_AUTO: Duration = Duration::from_secs(1);
/// However large the rest of the process is, an arena that spills may keep this share of that figure.
pub const LEAST_AUTO_SHARE: usize = 32;

// Spilling from a GPU

/// Below this, keeping track of a storage costs about as much memory as moving it frees.
pub const SMALLEST_SPILLED: usize = 1024;
/// Writing and reading run ahead by up to this share of the limit.
pub const SPILL_LEAD: usize = 3;
/// Searches skip what is in use, so they are made for at least this share of the limit at a time.
pub const SPILL_BATCH: usize = 64;
/// Torch empties its cache before it says that a GPU is full, so this share of the live bytes then
/// moves at once.
pub const FULL_CARD_BATCH: usize = 8;
/// Below this share of a full GPU, a part is the usual overhead and is not blamed.
pub const BLAMED_SHARE: usize = 6;
/// A GPU's storage goes to the file through a buffer of this size.
pub const FILE_BUFFER: usize = 4 << 20;
/// For about how many uses a rise in memory is remembered: those of a few layers.
pub const USES_REMEMBERED: usize = 64;
/// An arena around a whole training run saves without end.
pub const LONGEST_PASS: usize = 1 << 16;
/// A smaller piece would save less than its copy costs.
pub const SMALLEST_PINNED_PIECE: usize = 1 << 20;
