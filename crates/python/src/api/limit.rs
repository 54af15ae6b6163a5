//! Reads `limit=`, and the names of devices.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyMapping, PyString};
use torcharena_core::budget::{Device, Limits, parse_size};
use torcharena_core::pager;
use torcharena_core::thresholds::SMALLEST_ROUNDED_LIMIT;

use super::arguments::wrong_type;
use crate::cpython::is_sequence_or_mapping;

pub(super) fn limit(value: &Bound<'_, PyAny>) -> PyResult<Limits> {
    // Casting anything else would run Python code, and swallow a Ctrl-C that lands in it.
    let Some(Ok(mapping)) = is_sequence_or_mapping(value).then(|| value.cast::<PyMapping>()) else {
        let Some(share) = share("limit", value)? else {
            return size("limit", value).map(Limits::on_each_device);
        };
        let mut limits = Limits::from(Some(share_of_cpu(share)?));
        limits.set_share(None, share);
        return Ok(limits);
    };
    let (mut by_device, mut seen) = (Limits::default(), Vec::new());
    for item in mapping.items()? {
        let (key, value): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item.extract()?;
        let (device, name) = (device_or_each_gpu(&key)?, format!("limit[{}]", key.repr()?));
        if seen.contains(&device) {
            return Err(PyValueError::new_err(format!("limit names {key} twice")));
        }
        seen.push(device);
        if let Some(share) = share(&name, &value)? {
            match device {
                Some(Device::CPU) => by_device.set(Device::CPU, share_of_cpu(share)?),
                gpu => by_device.set_share(gpu, share),
            }
            continue;
        }
        let bytes = if value.is_none() { usize::MAX } else { size(&name, &value)? };
        match device {
            Some(device) => by_device.set(device, bytes),
            None => by_device.set_each_cuda_device(bytes),
        }
    }
    Ok(by_device)
}

/// `0.8` for "80%".
fn share(name: &str, value: &Bound<'_, PyAny>) -> PyResult<Option<f64>> {
    let Ok(text) = value.cast::<PyString>() else { return Ok(None) };
    let Some(percent) = pager::parse_percent(&text.to_string_lossy()) else { return Ok(None) };
    percent.map(|it| Some(it / 100.0)).or_else(|reason| not_a_size(name, value, reason))
}

fn share_of_cpu(share: f64) -> PyResult<usize> {
    let allowed = pager::allowed()
        .ok_or_else(|| PyValueError::new_err("/proc does not say how much memory there is"))?;
    Ok(((allowed as f64 * share) as usize).max(1))
}

/// One device. The package has already put an index on a bare "cuda".
pub(super) fn device(value: &Bound<'_, PyAny>) -> PyResult<Device> {
    device_or_each_gpu(value)?.ok_or_else(|| PyValueError::new_err("name one CUDA device"))
}

/// Whether an arena's name reads as a size with a unit. Models are called "7B", so that does not.
pub(super) fn looks_like_size(name: &str) -> bool {
    let unit = name.trim_start_matches(|it: char| !it.is_alphabetic()).trim_end();
    !matches!(unit, "" | "B" | "b") && parse_size(name).is_ok()
}

/// Takes text, or a `torch.device`. `None` stands for a bare "cuda".
fn device_or_each_gpu(value: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    if !value.is_instance_of::<PyString>()
        && value.get_type().fully_qualified_name()? != "torch.device"
    {
        return Err(wrong_type("a device", "text such as 'cuda:0', or a torch.device", value));
    }
    let text = value.str()?.to_string_lossy().into_owned();
    let index =
        text.strip_prefix("cuda:").filter(|it| it.bytes().all(|byte| byte.is_ascii_digit()));
    match (text.as_str(), index.and_then(|index| Device::cuda(index.parse().ok()?))) {
        ("cpu" | "cpu:0", _) => Ok(Some(Device::CPU)),
        ("cuda", _) => Ok(None),
        (_, Some(gpu)) => Ok(Some(gpu)),
        _ => Err(PyValueError::new_err(format!(
            "{} is not a device whose memory can be counted. Write 'cpu', 'cuda', or one such as \
             'cuda:1'.",
            value.repr()?
        ))),
    }
}

pub(super) fn size(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    let bytes = if let Ok(text) = value.cast::<PyString>() {
        parse_size(&text.to_string_lossy())
    } else if let Ok(number) = value.cast::<PyFloat>().map(|number| number.value()) {
        match (0.0..usize::MAX as f64).contains(&number) {
            true if number.fract() == 0.0 || number >= SMALLEST_ROUNDED_LIMIT => {
                Ok(number as usize)
            }
            true => Err("it counts bytes, so multiply a share by the total, or write a unit"),
            false => Err("it is not a number of bytes above zero"),
        }
    } else if value.is_instance_of::<PyBool>() || !value.hasattr("__index__")? {
        return Err(wrong_type(name, "a number of bytes, or text such as '512MiB'", value));
    } else {
        value.extract().map_err(|_| "it is negative or too large")
    };
    match bytes {
        Ok(0) => Err("zero allows nothing; for no limit, pass None"),
        other => other,
    }
    .or_else(|reason| not_a_size(name, value, reason))
}

fn not_a_size<T>(name: &str, value: &Bound<'_, PyAny>, reason: &str) -> PyResult<T> {
    Err(PyValueError::new_err(format!("{name}={} is not a size: {reason}", value.repr()?)))
}
