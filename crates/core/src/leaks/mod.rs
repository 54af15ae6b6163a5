//! The arithmetic of leak reports: when growth is suspicious, and how live tensors form groups.
//!
//! It uses no other folder, and knows neither libtorch nor Python.

mod groups;
mod growth;
mod line;
mod process_growth;
mod timeline;

pub use groups::{Group, Sighting, Storage, Via, group};
pub use growth::{Growth, Level};
pub use line::{Line, Lines};
pub use process_growth::{Look, ProcessGrowth};
pub use timeline::Timeline;
