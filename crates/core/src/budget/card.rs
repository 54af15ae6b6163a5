//! What fills a GPU, and which part is to blame when it runs out.

use super::device::Device;
use super::size::Bytes;
use crate::thresholds::BLAMED_SHARE;

const TENSORS: &str = "Tensors are to blame.";

/// What torch's allocator has taken from a GPU.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cache {
    pub tensors: usize,
    /// In segments that hold no tensor, which torch gives back before it fails.
    pub idle: usize,
    /// The gaps beside tensors, which it cannot give back.
    pub fragmentation: usize,
}

/// All of a GPU's memory, from the side of one process.
#[derive(Debug, Clone, Copy)]
pub struct Card {
    pub cache: Cache,
    pub free: usize,
    pub total: usize,
    /// What `nvidia-smi` shows for the process, if the driver tells.
    pub process: Option<usize>,
}

impl Cache {
    pub fn reserved(self) -> usize {
        self.tensors + self.idle + self.fragmentation
    }
}

impl Card {
    /// What the process has outside torch's allocator. Without a figure for the process, this has
    /// all the other processes too.
    pub fn context(self) -> usize {
        self.process.unwrap_or(self.used()).saturating_sub(self.cache.reserved())
    }

    fn used(self) -> usize {
        self.total.saturating_sub(self.free)
    }

    fn other_processes(self) -> usize {
        self.used().saturating_sub(self.cache.reserved() + self.context())
    }

    /// Says what fills it, and why that leaves no room for a request.
    pub fn explain(self, device: Device, requested: usize) -> String {
        let Cache { tensors, idle, fragmentation } = self.cache;
        let outside = match self.process {
            Some(_) => format!(
                "{} of context and libraries, and {} of other processes",
                Bytes(self.context()),
                Bytes(self.other_processes()),
            ),
            None => {
                format!("and {} of context, libraries and other processes", Bytes(self.context()))
            }
        };
        let blame = self.blame(requested);
        let may_not_do = blame != TENSORS && requested <= self.total && tensors > self.total / 2;
        let caveat =
            if may_not_do { " Tensors take most of it, so that may not be enough." } else { "" };
        format!(
            "The {} of {device} hold {} of tensors, {} of idle cache, {} of fragmentation, {outside}. {}{caveat}",
            Bytes(self.total),
            Bytes(tensors),
            Bytes(idle),
            Bytes(fragmentation),
            blame,
        )
    }

    /// The largest part that is no tensor's, if it would have made the room and is not slight.
    fn blame(self, requested: usize) -> &'static str {
        if requested > self.total {
            return "The request is to blame: it is larger than the whole GPU.";
        }
        let outside = match self.process {
            Some(_) => {
                "The context and libraries are to blame: something takes memory from CUDA \
                 directly, as NCCL, CuPy and JAX do."
            }
            None => "What is outside torch is to blame: see nvidia-smi for other processes.",
        };
        let suspects = [
            (
                self.cache.fragmentation,
                "Fragmentation is to blame: set PYTORCH_ALLOC_CONF=expandable_segments:True.",
            ),
            (
                self.cache.idle,
                "The idle cache is to blame: a CUDA graph or a MemPool keeps it, or a capture is \
                 under way.",
            ),
            (self.context(), outside),
            (self.other_processes(), "Other processes are to blame: see nvidia-smi."),
            // Torch takes memory in segments, so a little of it may be free and yet too little.
            (
                if self.free >= requested { self.free } else { 0 },
                "A cap is to blame, since the GPU has room: see \
                 torch.cuda.set_per_process_memory_fraction.",
            ),
        ];
        let least = requested.saturating_sub(self.free).max(self.total / BLAMED_SHARE);
        let largest = suspects.into_iter().filter(|it| it.0 >= least).max_by_key(|it| it.0);
        largest.map_or(TENSORS, |it| it.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The parts are tensors, idle cache, fragmentation, context and other processes, of 1,000.
    fn blamed(parts: [usize; 5], requested: usize) -> &'static str {
        let [tensors, idle, fragmentation, _, others] = parts;
        let (cache, used) = (Cache { tensors, idle, fragmentation }, parts.iter().sum::<usize>());
        let card = Card { cache, free: 1000 - used, total: 1000, process: Some(used - others) };
        assert_eq!([card.context(), card.other_processes()], parts[3..]);
        card.blame(requested).split(" to blame").next().unwrap()
    }

    #[test]
    fn each_part_is_blamed_when_it_has_taken_the_room() {
        assert_eq!(blamed([950, 0, 20, 25, 0], 10), "Tensors are");
        assert_eq!(blamed([600, 0, 370, 25, 0], 10), "Fragmentation is");
        assert_eq!(blamed([600, 370, 0, 25, 0], 10), "The idle cache is");
        assert_eq!(blamed([600, 0, 0, 395, 0], 10), "The context and libraries are");
        assert_eq!(blamed([300, 0, 200, 25, 470], 10), "Other processes are");
        assert_eq!(blamed([300, 0, 0, 25, 0], 10), "A cap is");
        assert_eq!(blamed([0, 0, 0, 25, 0], 1001), "The request is");
    }

    #[test]
    fn a_part_that_would_not_have_been_enough_is_not_blamed() {
        assert_eq!(blamed([600, 0, 300, 25, 0], 400), "Tensors are");
        assert_eq!(blamed([300, 0, 0, 25, 0], 700), "Tensors are");
    }
}
