//! Solves `A x = b` for a sparse `A`, with gradients for its values and for `b`.

use faer::Col;
use faer::linalg::solvers::Solve;
use faer::sparse::{SparseColMat, Triplet};
use pyo3::prelude::*;
use torcharena::{Error, Operator, Result, Scope, Tensor, call_from_python};

/// Its inputs are the rows, columns and values of the entries of `A`, and then `b`.
struct SparseSolve {
    size: i64,
}

type Entry = Triplet<usize, usize, f64>;

fn vector<T: torcharena::Element>(name: &str, tensor: &Tensor<'_>) -> Result<Vec<T>> {
    match tensor.shape()[..] {
        [_] => tensor.to_vec().map_err(|error| Error::Invalid(format!("{name}: {error}"))),
        ref shape => {
            Err(Error::Invalid(format!("{name} must be a vector, not of shape {shape:?}")))
        }
    }
}

impl SparseSolve {
    /// Checks every size and index before the solver sees any.
    fn entries(&self, inputs: &[Tensor<'_>]) -> Result<Vec<Entry>> {
        let size = self.size;
        if size < 0 {
            return Err(Error::Invalid(format!("size is negative: {size}")));
        }
        if inputs[3].shape() != [size] {
            return Err(Error::Invalid(format!(
                "size is {size}, but b has the shape {:?}",
                inputs[3].shape()
            )));
        }
        let (rows, columns) =
            (vector::<i64>("rows", &inputs[0])?, vector::<i64>("columns", &inputs[1])?);
        let values = vector::<f64>("values", &inputs[2])?;
        let lengths = [rows.len(), columns.len(), values.len()];
        if lengths != [values.len(); 3] {
            return Err(Error::Invalid(format!(
                "rows, columns and values differ in length: {lengths:?}"
            )));
        }
        if let Some(index) = rows.iter().chain(&columns).find(|index| !(0..size).contains(index)) {
            return Err(Error::Invalid(format!(
                "the index {index} is out of range for size {size}"
            )));
        }
        let entry = |((row, column), value)| Triplet::new(row as usize, column as usize, value);
        Ok(rows.into_iter().zip(columns).zip(values).map(entry).collect())
    }
}

fn solve(entries: &[Entry], b: &[f64]) -> Result<Vec<f64>> {
    if entries.iter().map(|entry| &entry.val).chain(b).any(|value| !value.is_finite()) {
        return Err(Error::Invalid("the system has a value that is not finite".into()));
    }
    if b.is_empty() {
        return Ok(Vec::new());
    }
    let singular = || Error::Invalid("the matrix is singular".into());
    let matrix =
        SparseColMat::try_new_from_triplets(b.len(), b.len(), entries).map_err(Error::other)?;
    let factors = matrix.sp_lu().map_err(|_| singular())?;
    // A zero pivot is not reported, but it divides every right-hand side into infinities or NaNs.
    let x: Vec<f64> = factors.solve(Col::from_fn(b.len(), |row| b[row])).iter().copied().collect();
    if x.iter().all(|value| value.is_finite()) { Ok(x) } else { Err(singular()) }
}

impl Operator for SparseSolve {
    fn forward<'s>(&self, scope: &Scope<'s, '_>, inputs: &[Tensor<'s>]) -> Result<Tensor<'s>> {
        let x = solve(&self.entries(inputs)?, &vector("b", &inputs[3])?)?;
        scope.from_slice(&x, &[self.size])
    }

    /// With `Aᵀ y = gradient`, the gradient of `b` is `y`, and that of entry `(i, j)` is `-yᵢ xⱼ`.
    fn backward<'s>(
        &self,
        scope: &Scope<'s, '_>,
        inputs: &[Tensor<'s>],
        x: &Tensor<'s>,
        gradient: &Tensor<'s>,
    ) -> Result<Vec<Option<Tensor<'s>>>> {
        let transpose = |entry: Entry| Triplet::new(entry.col, entry.row, entry.val);
        let transposed: Vec<_> = self.entries(inputs)?.into_iter().map(transpose).collect();
        let y = scope.from_slice(&solve(&transposed, &gradient.to_vec()?)?, &[self.size])?;
        let of_values =
            y.index_select(0, &inputs[0])?.mul(&x.index_select(0, &inputs[1])?)?.neg()?;
        Ok(vec![None, None, Some(of_values), Some(y)])
    }
}

/// Solves `A x = b`, where `A[rows[k], columns[k]]` is `values[k]`. Repeated entries add up.
#[pyfunction(name = "solve")]
fn solve_from_python<'py>(
    size: i64,
    rows: &Bound<'py, PyAny>,
    columns: &Bound<'py, PyAny>,
    values: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    call_from_python(b.py(), SparseSolve { size }, &[rows, columns, values, b])
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(solve_from_python, module)?)
}
