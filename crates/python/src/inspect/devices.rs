//! Numbers and names the devices that a census meets.

use pyo3::prelude::*;
use torcharena_core::budget::Device;

use crate::host::{self, host};

#[derive(Default)]
pub(super) struct DeviceNames {
    /// The first is `None` for a kind of device that is not counted, such as `meta`.
    known: Vec<(Option<Device>, String)>,
}

impl DeviceNames {
    /// Whatever is not a tensor or a storage is on the CPU.
    pub(super) fn of(&mut self, object: &Bound<'_, PyAny>) -> usize {
        let facts = host::facts(object).or_else(|| host::storage_facts(object));
        let device = facts.map_or(Some(Device::CPU), |facts| facts.device());
        if let Some(index) = self.known.iter().position(|it| device.is_some() && it.0 == device) {
            return index;
        }
        let name = device.map(|it| it.to_string()).or_else(|| ask_torch(object).ok());
        let name = name.unwrap_or_else(|| "unknown".into());
        self.known.iter().position(|it| it.1 == name).unwrap_or_else(|| {
            self.known.push((device, name));
            self.known.len() - 1
        })
    }

    pub(super) fn name(&self, index: usize) -> String {
        self.known[index].1.clone()
    }
}

/// Neither a subclass's own `device` nor its `__torch_function__` runs.
fn ask_torch(tensor: &Bound<'_, PyAny>) -> PyResult<String> {
    let py = tensor.py();
    let getter = host(py).tensor_base.bind(py).getattr("device")?;
    let guard = py.import("torch._C")?.call_method0("DisableTorchFunction")?;
    guard.call_method0("__enter__")?;
    let device = getter.call_method1("__get__", (tensor,));
    guard.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    Ok(device?.to_string())
}
