//! Scopes on a CUDA device. `make test-cuda` runs these, on a GPU or on the test double.

use torcharena::{
    Device, Error, Result, Scope, Tensor, scope, scope_with_limit, scope_with_limits,
};

const MIB: usize = 1 << 20;
const GPU: Device = Device::Cuda(0);

/// No kernel is needed to make it, and its source on the CPU is gone when this returns.
fn on<'scope>(s: &Scope<'scope, '_>, device: Device, bytes: usize) -> Result<Tensor<'scope>> {
    s.zeros(&[bytes as i64 / 4])?.to_device(device)
}

fn live(s: &Scope<'_, '_>, device: Device) -> Result<usize> {
    Ok(s.stats_on(device)?.live_bytes)
}

/// The linker drops libtorch's CUDA library from a program that names nothing in it.
fn load_cuda() {
    // SAFETY: it is a C string, and the library is a part of the libtorch that is already loaded.
    let library = unsafe { libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null() && torcharena::tch::Cuda::is_available(), "there is no CUDA");
}

#[test]
#[ignore = "needs CUDA"]
fn each_device_has_its_own_count_and_limit() -> Result<()> {
    load_cuda();
    scope_with_limits(&[(GPU, 3 * MIB), (Device::Cuda(7), 1)], |s| {
        let (held, small) = (on(s, GPU, 2 * MIB)?, on(s, GPU, 4)?);
        let _unlimited = on(s, Device::Cpu, 8 * MIB)?;
        assert_eq!((live(s, GPU)?, live(s, Device::Cpu)?), (2 * MIB + 512, 8 * MIB));
        let refused = on(s, GPU, MIB);
        assert!(matches!(&refused, Err(Error::OutOfMemory(it)) if it.contains("cuda:0")));
        assert_eq!(s.stats_on(GPU)?.peak_bytes, 2 * MIB + 512);
        drop((held, small));
        on(s, GPU, 3 * MIB).map(drop)
    })?;
    let refused = scope_with_limit(MIB, |s| on(s, GPU, 2 * MIB).map(drop));
    assert!(matches!(refused, Err(Error::OutOfMemory(_))));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn nested_limits_all_apply_and_bytes_follow_their_handles() -> Result<()> {
    load_cuda();
    scope_with_limits(&[(GPU, 6 * MIB)], |s| {
        let (escaped, _kept) = s.nested_with_limits(&[(GPU, 8 * MIB)], |inner| {
            assert!(matches!(on(inner, GPU, 7 * MIB), Err(Error::OutOfMemory(_))));
            let kept = inner.keep(on(inner, GPU, 3 * MIB)?);
            std::mem::forget(on(inner, GPU, MIB)?);
            Ok((inner.escape(on(inner, GPU, 2 * MIB)?), kept))
        })?;
        assert_eq!(live(s, GPU)?, 5 * MIB);
        drop(escaped);
        assert_eq!(live(s, GPU)?, 3 * MIB);
        let refused = s.nested_with_limits(&[(GPU, MIB)], |it| on(it, GPU, 2 * MIB).map(drop));
        assert!(matches!(refused, Err(Error::OutOfMemory(_))));
        Ok(())
    })
}

#[test]
#[ignore = "needs CUDA"]
fn backward_on_autograds_thread_is_its_callers_to_pay_for() -> Result<()> {
    load_cuda();
    scope(|s| {
        let weight = on(s, GPU, 4 * MIB)?.with_grad()?;
        let (first, second) = (weight.mul_scalar(2.0)?.sum()?, weight.mul_scalar(2.0)?.sum()?);
        let refused = s.nested_with_limits(&[(GPU, MIB)], |_| first.backward());
        assert!(matches!(refused, Err(Error::OutOfMemory(_))), "{refused:?}");
        s.nested(|step| {
            second.backward()?;
            assert_eq!(live(step, GPU)?, 4 * MIB);
            Ok(())
        })
    })
}
