use torcharena::{Kind, Result, Tensor, scope};

use crate::{assert_fails_with, failure};

#[track_caller]
fn assert_close(tensor: Result<Tensor<'_>>, expected: &[f64]) {
    let values = tensor.and_then(|it| it.to_kind(Kind::Double)?.to_vec::<f64>()).unwrap();
    let is_close = values.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close && values.len() == expected.len(), "{values:?} is not {expected:?}");
}

#[test]
fn data_goes_in_and_out_in_row_major_order() -> Result<()> {
    scope(|s| {
        let x = s.from_slice(&[1i64, 2, 3, 4, 5, 6], &[2, 3])?;
        assert_eq!((x.shape(), x.numel(), x.kind()?), (vec![2, 3], 6, Kind::Int64));
        assert_eq!(x.transpose(0, 1)?.to_vec::<i64>()?, [1, 4, 2, 5, 3, 6]);
        assert_eq!(s.from_slice(&[true, false], &[2])?.to_vec::<bool>()?, [true, false]);
        assert_eq!(s.from_slice(&[2.5f32], &[])?.item::<f64>()?, 2.5);
        assert!(s.from_slice::<f32>(&[], &[0, 3])?.to_vec::<f32>()?.is_empty());
        assert_eq!(format!("{x:?}"), "Tensor(Int64, [2, 3])");
        Ok(())
    })
}

#[test]
fn an_empty_tensor_never_shows_what_its_memory_held_before() -> Result<()> {
    scope(|s| {
        for count in [16, 1 << 18] {
            // The pool hands out the block that was freed last.
            s.full(&[count], 7.0)?.close();
            assert!(!s.empty(&[count])?.to_vec::<f32>()?.contains(&7.0));
        }
        Ok(())
    })
}

#[test]
fn wrong_lengths_shapes_and_types_name_the_cause() -> Result<()> {
    scope(|s| {
        assert_fails_with(s.from_slice(&[1.0f32], &[1000]), "needs 1000 elements, but there are 1");
        assert_fails_with(s.from_slice(&[1.0f32], &[-1]), "negative");
        assert_fails_with(s.from_slice::<f32>(&[], &[1 << 32, 1 << 32]), "overflows");
        let x = s.ones(&[2, 3])?;
        assert_fails_with(x.to_vec::<f64>(), "dtype Double, not Float");
        assert_fails_with(x.item::<f64>(), "[2, 3]");
        assert_fails_with(x.index_select(0, &s.from_slice(&[2i64], &[1])?), "out of range");
        assert_fails_with(s.ones(&[1])?.expand(&[1 << 60])?.to_vec::<f32>(), "elements");
        assert_fails_with(x.backward(), "grad");
        assert_eq!(
            failure(x.matmul(&x)),
            "mm: mat1 and mat2 shapes cannot be multiplied (2x3 and 2x3)"
        );
        Ok(())
    })
}

#[test]
fn integer_division_never_traps() -> Result<()> {
    scope(|s| {
        let number = |value: i64| s.from_slice(&[value], &[1]);
        assert_fails_with(number(1)?.floor_div(&number(0)?), "ZeroDivisionError");
        assert_eq!(number(i64::MIN)?.floor_div(&number(-1)?)?.item::<i64>()?, i64::MIN);
        assert_eq!(number(-7)?.floor_div(&number(2)?)?.item::<i64>()?, -4);
        Ok(())
    })
}

#[test]
fn zero_strides_and_windows_are_errors() -> Result<()> {
    scope(|s| {
        let (image, kernel) = (s.ones(&[1, 1, 4, 4])?, s.ones(&[1, 1, 2, 2])?);
        for (size, stride, padding) in [(2, 0, 0), (0, 1, 0), (2, -1, 0), (2, 1, -1)] {
            assert!(image.max_pool2d(size, stride, padding).is_err());
            assert!(image.avg_pool2d(size, stride, padding).is_err());
            assert!(size == 0 || image.conv2d(&kernel, None, stride, padding).is_err());
        }
        Ok(())
    })
}

#[test]
fn operations_take_their_arguments_in_the_documented_order() -> Result<()> {
    scope(|s| {
        let x = s.from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
        let (row, classes) = (x.select(0, 0)?, s.from_slice(&[1i64, 0], &[2])?);
        assert_close(x.sub(&row), &[0.0, 0.0, 2.0, 2.0]);
        assert_close(x.div(&row), &[1.0, 1.0, 3.0, 2.0]);
        assert_close(x.pow(2.0)?.clamp(2.0, 10.0), &[2.0, 4.0, 9.0, 10.0]);
        assert_close(x.linear(&x, Some(&row)), &[6.0, 13.0, 12.0, 27.0]);
        assert_close(x.sum_over(&[0], false), &[4.0, 6.0]);
        assert_close(x.mean_over(&[1], true), &[1.5, 3.5]);
        assert_close(x.max_over(&[1], false), &[2.0, 4.0]);
        assert_close(x.narrow(1, 1, 1), &[2.0, 4.0]);
        assert_close(x.gather(1, &classes.unsqueeze(1)?), &[2.0, 3.0]);
        assert_close(x.masked_fill(&x.gt(&row)?, 0.0), &[1.0, 2.0, 0.0, 0.0]);
        assert_close(s.embedding(&x, &classes), &[3.0, 4.0, 1.0, 2.0]);
        assert_close(s.stack(&[&row, &row], 1), &[1.0, 1.0, 2.0, 2.0]);
        assert_close(x.softmax(1), &[0.26894, 0.73106, 0.26894, 0.73106]);
        assert_close(x.layer_norm(&[2], Some(&row), None), &[-1.0, 2.0, -1.0, 2.0]);
        assert_close(x.cross_entropy(&classes), &[0.81326]);
        assert_close(row.binary_cross_entropy(&classes.to_kind(Kind::Float)?), &[1.22009]);
        assert_close(x.mse(&x.zeros_like()?), &[7.5]);

        let image = x.reshape(&[1, 1, 2, 2])?;
        assert_close(image.conv2d(&s.ones(&[1, 1, 2, 2])?, None, 2, 1), &[1.0, 2.0, 3.0, 4.0]);
        assert_close(x.reshape(&[1, 1, 4])?.conv1d(&s.ones(&[1, 1, 2])?, None, 2, 0), &[3.0, 7.0]);
        assert_close(image.max_pool2d(2, 1, 0), &[4.0]);
        assert_close(image.avg_pool2d(2, 1, 0), &[2.5]);
        assert_close(image.adaptive_avg_pool2d(1, 2), &[2.0, 3.0]);
        Ok(())
    })
}

#[test]
fn a_view_shares_memory_and_outlives_its_base_but_a_copy_does_not_share() -> Result<()> {
    scope(|s| {
        let mut x = s.zeros(&[2, 2])?;
        let (view, copy) = (x.select(0, 1)?, x.copy()?);
        x.fill(3.0)?;
        x.close();
        assert_close(Ok(view), &[3.0, 3.0]);
        assert_close(copy.sum(), &[0.0]);
        Ok(())
    })
}

#[test]
fn gradients_reach_leaves_through_closed_intermediates() -> Result<()> {
    scope(|s| {
        let x = s.from_slice(&[1.0f32, 2.0], &[2])?.with_grad()?;
        assert!(x.grad().is_none());
        let loss =
            s.nested(|inner| Ok(inner.escape(inner.full(&[2], 3.0)?.mul(&x)?.mul(&x)?.sum()?)))?;
        loss.backward()?;
        assert_close(Ok(x.grad().unwrap()), &[6.0, 12.0]);
        Ok(())
    })
}
