use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::{mem, thread};

use torcharena::{Device, Error, Kind, Resource, Result, Scope, tch};
use torcharena::{no_grad, scope, scope_with_limit, scope_with_limits};

use crate::assert_fails_with;

type Log = Rc<RefCell<Vec<usize>>>;

fn logged<'s>(s: &Scope<'s, '_>, log: &Log, id: usize) -> Result<Resource<'s, u8>> {
    let log = log.clone();
    s.resource(id as *mut u8, 100, move |pointer| log.borrow_mut().push(pointer as usize))
}

#[test]
fn a_dropped_handle_frees_at_once() -> Result<()> {
    scope(|s| {
        let (x, y) = (s.zeros(&[1000])?, s.zeros(&[500])?);
        assert_eq!(s.stats().live_bytes, 6000);
        drop(x);
        y.close();
        let stats = s.stats();
        assert_eq!(
            (stats.born, stats.released, stats.live_bytes, stats.peak_bytes),
            (2, 2, 0, 6000)
        );
        Ok(())
    })
}

#[test]
fn forgotten_handles_are_released_newest_first_however_the_scope_ends() {
    let endings: [fn() -> Result<()>; 3] = [|| Ok(()), || Err(Error::other("no")), || panic!("no")];
    for ending in endings {
        let log = Log::default();
        scope(|s| {
            let nest = || {
                s.nested(|inner| {
                    mem::forget((
                        logged(inner, &log, 1)?,
                        inner.zeros(&[10])?,
                        logged(inner, &log, 2)?,
                    ));
                    ending()
                })
            };
            drop(catch_unwind(AssertUnwindSafe(nest)));
            assert_eq!((log.borrow().clone(), s.stats().live_bytes), (vec![2, 1], 0));
            let _after = s.zeros(&[10])?;
            assert_eq!(s.stats().live_bytes, 40);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn a_release_that_panics_stops_no_other() {
    let log = Log::default();
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        scope(|s| {
            mem::forget((logged(s, &log, 1)?, s.resource(2 as *mut u8, 0, |_| panic!("free"))?));
            Ok(())
        })
    }));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"free"));
    assert_eq!(*log.borrow(), [1]);
}

#[test]
fn tuples_vectors_and_maps_escape_to_the_parent() -> Result<()> {
    let log = Log::default();
    scope(|s| {
        let (list, hashed, ordered, [one], resource) = s.nested(|inner| {
            let value = |value| inner.full(&[1], value);
            let maps = (HashMap::from([("a", value(2.0)?)]), BTreeMap::from([(7, value(3.0)?)]));
            let all =
                (vec![value(1.0)?], maps.0, maps.1, [Some(value(4.0)?)], logged(inner, &log, 1)?);
            let escaped = inner.escape(all);
            assert_eq!(inner.stats().escaped, 5);
            Ok(escaped)
        })?;
        let joined = s.cat(&[&list[0], &hashed["a"], &ordered[&7], &one.unwrap()], 0)?;
        assert_eq!(joined.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
        mem::forget(resource);
        assert!(log.borrow().is_empty());
        Ok(())
    })?;
    assert_eq!(*log.borrow(), [1]);
    Ok(())
}

#[test]
fn a_kept_handle_outlives_every_scope_and_counts_until_it_is_freed() -> Result<()> {
    let log = Log::default();
    let (x, resource) = scope(|s| {
        let kept =
            s.nested(|inner| Ok(inner.keep((inner.ones(&[3])?, logged(inner, &log, 9)?))))?;
        assert_eq!(s.stats().live_bytes, 12 + 100);
        Ok(kept)
    })?;
    assert_eq!((x.sum()?.item::<f64>()?, resource.as_ptr() as usize), (3.0, 9));
    resource.close();
    assert_eq!(*log.borrow(), [9]);
    Ok(())
}

#[test]
fn a_limit_covers_children_and_other_scopes_opened_inside() -> Result<()> {
    let log = Log::default();
    scope_with_limit(4000, |s| {
        let x = s.empty(&[1000])?;
        assert!(matches!(
            s.nested(|inner| inner.empty(&[1]).map(drop)),
            Err(Error::OutOfMemory(_))
        ));
        assert_fails_with(scope(|own| own.empty(&[1]).map(drop)), "its limit is 3.9 KiB");
        assert_fails_with(logged(s, &log, 5), " out of memory.");
        assert_eq!(*log.borrow(), [5]);
        x.close();
        assert_fails_with(s.nested_with_limit(8, |inner| inner.empty(&[3]).map(drop)), "12 bytes");
        s.empty(&[1000]).map(drop)
    })
}

#[test]
fn bad_resources_and_absurd_sizes_are_errors() -> Result<()> {
    scope(|s| {
        assert_fails_with(s.resource(std::ptr::null_mut::<u8>(), 0, |_| unreachable!()), "null");
        assert!(matches!(s.empty(&[1 << 58]), Err(Error::OutOfMemory(_))));
        assert_fails_with(s.empty(&[-1]), "negative");
        assert_fails_with(s.empty(&[1 << 40, 1 << 40]), "overflow");
        Ok(())
    })
}

#[test]
fn another_threads_tensors_are_neither_counted_nor_limited() -> Result<()> {
    scope_with_limit(8, |s| {
        thread::spawn(|| scope(|own| own.zeros(&[1000]).map(drop))).join().unwrap()?;
        assert_eq!(s.stats().peak_bytes, 0);
        Ok(())
    })
}

#[test]
fn a_tensor_crosses_threads_only_when_no_alias_remains() -> Result<()> {
    scope(|s| {
        let x = s.from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
        let (view, alias) = (x.select(0, 0)?, x.detach()?);
        let x = x.into_sendable().unwrap_err().tensor;
        drop(view.into_sendable().unwrap_err());
        let x = x.into_sendable().unwrap_err().tensor;
        alias.close();
        assert!(s.ones(&[1])?.with_grad()?.relu()?.into_sendable().is_err());
        let sent = x.into_sendable()?;
        let sum = thread::spawn(|| scope(|own| own.receive(sent).sum()?.item::<f64>()));
        assert_eq!(sum.join().unwrap()?, 10.0);
        Ok(())
    })
}

#[test]
fn a_refusal_leaves_a_growing_tensor_whole_and_no_failed_pass_charged() -> Result<()> {
    let mut older = tch::Tensor::zeros([2], (Kind::Float, Device::Cpu));
    scope_with_limit(1000, |_| Ok(older.f_resize_([1000]).unwrap_err()))?;
    assert_eq!(older.size(), [2]);
    scope(|s| {
        let weight = s.ones(&[1000])?.with_grad()?;
        let step = |step: &Scope| {
            let hidden = step.ones(&[1000])?.mul(&weight)?.relu()?;
            hidden.mul(&hidden)?.sum()?.add(&hidden.relu()?.sum()?)?.backward()
        };
        let failed = (1..20).take_while(|count| s.nested_with_limit(count * 2000, step).is_err());
        assert!(failed.inspect(|_| assert_eq!(s.stats().live_bytes, 4000)).count() > 8);
        Ok(())
    })
}

#[test]
fn grad_mode_is_restored_after_a_panic() -> Result<()> {
    assert!(catch_unwind(|| no_grad(|| panic!("inside"))).is_err());
    scope(|s| {
        let x = s.ones(&[1])?.with_grad()?;
        assert!(x.relu()?.requires_grad() && !no_grad(|| x.relu())?.requires_grad());
        Ok(())
    })
}

#[test]
fn limits_are_by_device_and_one_that_cannot_be_counted_is_an_error() -> Result<()> {
    scope_with_limits(&[(Device::Cpu, 1024), (Device::Cuda(7), 1)], |s| {
        let _fits = s.zeros(&[256])?;
        assert!(matches!(s.zeros(&[1]), Err(Error::OutOfMemory(_))));
        assert_eq!(s.stats_on(Device::Cuda(7))?.peak_bytes, 0);
        let uncountable = s.nested_with_limits(&[(Device::Mps, 1)], |_| Ok(()));
        assert_fails_with(uncountable, "Mps cannot be counted");
        Ok(())
    })
}
