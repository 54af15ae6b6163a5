//! The list. `torcharena doctor` prints it with a probe of each entry, and tests hold the manual
//! and the process to it.

use pyo3::prelude::*;
use torcharena_torch::{allocator, paging, spill};

use self::Feature::*;
use self::Install::*;
use super::{passes, tensors};
use crate::host::{arena_error, callbacks};
use crate::job::imports;
use crate::limits::{Payers, covers};
use crate::release;

#[derive(Clone, Copy, PartialEq)]
pub enum Feature {
    Arena,
    Locals,
    Limit,
    Budget,
    /// Releasing what others refer to: `release`, `own`, `share`, `adopt`, `release="all"`,
    /// `free_graphs` and `dry_run`.
    Release,
    Resource,
    Spill,
    MemoryLimit,
    /// `profile=True`, `leak_check`, `snapshot` and `why_alive`.
    Report,
    Trim,
    Run,
}

impl Feature {
    pub fn name(self) -> &'static str {
        match self {
            Arena => "arena",
            Locals => "releasing locals",
            Limit => "limit",
            Budget => "Budget",
            Release => "forced release",
            Resource => "Resource",
            Spill => "spill",
            MemoryLimit => "memory limit",
            Report => "reporting",
            Trim => "trim",
            Run => "run",
        }
    }
}

pub struct Hook {
    pub name: &'static str,
    pub purpose: &'static str,
    /// Python's names have dots, and include subclasses. `*` matches any text.
    pub targets: &'static [&'static str],
    pub features: &'static [Feature],
    pub(super) install: Install,
}

pub(super) enum Install {
    /// In one step under the GIL, and once.
    Native(fn(Python<'_>) -> PyResult<()>),
    /// By Python code, which an interruption, another thread or a `fork` may make run again.
    InPython(fn(Python<'_>) -> PyResult<()>),
    /// By the code that uses it, and only once that has work for it.
    WhenNeeded,
}

pub const HOOKS: &[Hook] = &[
    Hook {
        name: "allocators",
        purpose: "Counts, limits and pools memory",
        targets: &[
            "c10::Allocator::allocate",
            "c10::cuda::CUDAAllocator::allocate",
            "c10::cuda::CUDAAllocator::recordStream",
            "c10::reportMemoryUsageToProfiler",
            "at::cuda::getCurrentCUDABlasHandle and its kin",
        ],
        features: &[Arena, Budget, MemoryLimit],
        install: Native(|_| allocator::install::<Payers>().map_err(arena_error)),
    },
    Hook {
        name: "tensor objects",
        purpose: "Hears of each tensor's birth and death",
        targets: &[
            "torch.Tensor.tp_alloc",
            "torch._C.TensorBase.tp_dealloc",
            "torch._C.TensorBase.tp_clear",
            "torch._C._TensorMeta.__init__",
        ],
        features: &[Arena],
        install: Native(tensors::install),
    },
    Hook {
        name: "backward passes",
        purpose: "Keeps off graphs that are in use, and carries limits to autograd's threads",
        targets: &["torch::autograd::Engine::execute", "aten::detach_"],
        features: &[Arena, Budget, Release, Resource, Report],
        install: Native(passes::install),
    },
    Hook {
        name: "addresses",
        purpose: "Spares a tensor whose address was taken",
        targets: &[
            "torch._C.TensorBase.data_ptr",
            "torch._C.TensorBase.const_data_ptr",
            "torch._C.StorageBase.data_ptr",
            "torch._C._to_dlpack",
            "torch._C._to_dlpack_versioned",
        ],
        features: &[Locals, Spill, MemoryLimit],
        install: Native(release::follow_addresses),
    },
    Hook {
        name: "refusals",
        purpose: "Leaves tensors and graphs whole when an allocation is refused",
        targets: &[
            "at::native::resize_",
            "at::native::set_",
            "c10::Allocator::clone",
            "torch::autograd::Engine::execute_with_graph_task",
            "aten::scatter_reduce_",
            "aten::index_reduce_",
            "aten::* on sparse tensors",
        ],
        features: &[Limit, MemoryLimit],
        install: Native(|_| allocator::install_recovery::<Payers>().map_err(arena_error)),
    },
    Hook {
        name: "threads",
        purpose: "Carries limits, and your line, to the threads and jobs that a block starts",
        targets: &[
            "_thread.start_new_thread",
            "threading.Thread.start",
            "concurrent.futures.thread._WorkItem.__init__",
            "concurrent.futures.thread._WorkItem.run",
            "multiprocessing.pool.ApplyResult.__init__",
            "multiprocessing.pool.ThreadPool.__init__",
            "multiprocessing.pool.ThreadPool._guarded_task_generation",
            "multiprocessing.pool.ThreadPool._map_async",
            "multiprocessing.pool.ThreadPool.apply_async",
            "multiprocessing.pool.ThreadPool.imap",
            "multiprocessing.pool.ThreadPool.imap_unordered",
        ],
        features: &[Limit, Budget, Run],
        install: InPython(|py| callbacks(py).cover_threads(py, covers::variable(py)?)),
    },
    Hook {
        name: "tensor methods",
        purpose: "Knows which tensors a native call is using",
        targets: &["torch._C.TensorBase.*"],
        features: &[Release, Report],
        install: Native(release::count_calls),
    },
    Hook {
        name: "CUDA graphs",
        purpose: "Spares the memory that a graph uses, and keeps out of its capture",
        targets: &["torch._C._CUDAGraph.*", "torch._C._acceleratorGraph.*"],
        features: &[Arena, Release, Trim],
        install: InPython(|py| callbacks(py).follow_cuda_graphs(py)),
    },
    Hook {
        name: "saved tensors",
        purpose: "Lets what autograd saves on a GPU move out and back",
        targets: &[
            "torch::autograd::SavedVariable",
            "at::TensorBase::set_data",
            "torch::autograd::impl::bump_version",
            "cudaStreamBeginCapture",
            "cudaStreamEndCapture",
        ],
        features: &[Spill, MemoryLimit],
        install: Native(|_| spill::install::<Payers>().map_err(arena_error)),
    },
    Hook {
        name: "paging",
        purpose: "Brings tensors in for operators, and makes other accesses wait while one moves",
        targets: &[
            "at::RecordFunction",
            "SIGSEGV",
            "sigaction(2)",
            "sigprocmask(2)",
            "read(2) and its kin",
            "write(2) and its kin",
            "cudaHostRegister",
        ],
        features: &[Spill, MemoryLimit],
        install: Native(|_| paging::install().map_err(arena_error)),
    },
    Hook {
        name: "other memory",
        purpose: "Makes room before a large allocation, and hears when mappings change",
        targets: &["malloc(3) and its kin", "mmap(2) and its kin"],
        features: &[MemoryLimit],
        install: Native(|_| paging::install_for_job().map_err(arena_error)),
    },
    Hook {
        name: "imports",
        purpose: "Measures the memory that libraries take as they are imported",
        targets: &["importlib._bootstrap._find_and_load"],
        features: &[Run],
        install: Native(imports::install),
    },
    Hook {
        name: "arrays",
        purpose: "Gives NumPy's arrays their lines",
        targets: &["PyDataMem_DefaultHandler"],
        features: &[Run],
        install: WhenNeeded,
    },
    Hook {
        name: "released tensors",
        purpose: "Makes every operator raise for a released tensor",
        targets: &["c10::DispatchKey::TESTING_ONLY_GenericWrapper"],
        features: &[Locals, Release],
        install: WhenNeeded,
    },
    Hook {
        name: "operators",
        purpose: "Sees each use of a tensor in a dry run, or in a CUDA graph's capture",
        targets: &["at::RecordFunction"],
        features: &[Release],
        install: WhenNeeded,
    },
    Hook {
        name: "modules",
        purpose: "Lists live modules and optimizers without searching the heap each time",
        targets: &[
            "torch.nn.Module.tp_alloc",
            "torch.optim.Optimizer.tp_alloc",
            "torch.optim.lr_scheduler.LRScheduler.tp_alloc",
            "torch.amp.GradScaler.tp_alloc",
        ],
        features: &[Limit, Release, Report],
        install: WhenNeeded,
    },
    Hook {
        name: "exit",
        purpose: "Reports as the program ends, however it does",
        targets: &["sys.exit", "SIGTERM"],
        features: &[Run],
        install: WhenNeeded,
    },
];
