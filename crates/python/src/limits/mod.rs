//! Who pays for an allocation, how limits reach the work that a block starts, and what a refusal
//! says.

pub mod covers;
pub mod payer;
pub mod refusal;
mod router;

pub use router::Payers;
