//! The memory limit is for the whole process, so its test has one to itself.

use torcharena::tch::{Device, Kind, Tensor};
use torcharena::{Error, Result, memory_size, paging, scope, set_memory_limit};

const MIB: usize = 1 << 20;

fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

fn filled(value: usize) -> Tensor {
    Tensor::full([MIB as i64], value as f64, (Kind::Float, Device::Cpu))
}

#[test]
fn plain_tch_code_stays_under_the_limit_with_the_right_values() -> Result<()> {
    let older = filled(7);
    assert!(
        matches!(set_memory_limit(Some(MIB), None), Err(Error::Invalid(it)) if it.contains("too low"))
    );
    assert_eq!(paging().limit_bytes, None);
    let limit = status("VmRSS:") + memory_size("96MiB")?;
    set_memory_limit(Some(limit), None)?;

    let mut tensors: Vec<_> = (0..80).map(filled).collect();
    for _ in 0..3 {
        tensors.iter_mut().for_each(|tensor| *tensor += &older);
    }
    for (index, tensor) in tensors.iter().enumerate() {
        assert!(tensor.equal(&filled(index + 21)));
    }
    let refused = scope(|s| s.zeros(&[32 * MIB as i64]).map(drop));
    assert!(matches!(refused, Err(Error::OutOfMemory(it)) if it.contains("needs 128.0 MiB")));
    assert!(status("VmHWM:") <= limit + limit / 50 && paging().written_bytes > 200 << 20);
    // Only what an operator announces is read ahead of it. Page faults would hide a broken hook.
    assert!(paging().read_bytes > 200 << 20);
    Ok(())
}
