use std::pin::pin;
use std::task::{Context, Waker};

use futures_executor::block_on;
use ray_actor::ErrorKind;
use testkit::PATIENCE;

use crate::support::{Counter, Gate, ray};

fn is_pending(future: impl Future) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

#[test]
fn each_way_of_awaiting_is_pending_until_the_call_ends() {
    let [busy, free] = [10, 20].map(|start| Counter::remote(start).spawn(ray()).unwrap());
    let (gate, _) = Gate::block(&busy);
    let refs = [busy.add(1), free.add(1), free.parse("x")];
    assert_eq!(block_on(ray().wait_async(&refs, 2)), [1, 2]);
    assert!(is_pending(refs[0].ready()) && is_pending(refs[0].clone().into_future()));
    assert!(is_pending(ray().wait_async(&refs, 3)));

    let (all, value) = (ray().wait_async(&refs, 99), refs[0].clone().into_future());
    gate.open();
    assert_eq!((block_on(all), block_on(value).unwrap()), (vec![0, 1, 2], 11));
    block_on(refs[2].ready());
    assert_eq!(block_on(refs[2].clone().into_future()).unwrap_err().kind(), ErrorKind::Failed);
}

#[test]
fn a_large_value_and_a_stored_one_can_be_awaited() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    assert!(block_on(counter.repeat("ab", 500_000).into_future()).unwrap() == "ab".repeat(500_000));
    assert_eq!(block_on(ray().put(&7).unwrap().into_future()).unwrap(), 7);
}

#[test]
fn thousands_of_refs_are_waited_for_and_awaited() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    let (gate, _) = Gate::block(&counter);
    let refs: Vec<_> = (0..5000).map(|_| counter.add(1)).collect();
    let mut futures: Vec<_> = refs.iter().map(|one| one.clone().into_future()).collect();
    assert!(futures.iter_mut().all(is_pending));
    gate.open();
    assert!(ray().wait(&refs, refs.len(), PATIENCE).unwrap().into_iter().eq(0..5000));
    assert!(futures.into_iter().map(|future| block_on(future).unwrap()).eq(1..=5000));
}

#[test]
fn a_method_takes_any_number_of_refs_and_sees_which_failed() {
    let [source, sum] = [0, 0].map(|start| Counter::remote(start).spawn(ray()).unwrap());
    let refs = vec![source.add(1), source.parse("x"), ray().put(&10).unwrap(), source.add(1)];
    assert_eq!(sum.add_all(&refs).get().unwrap(), [Ok(1), Err(ErrorKind::Failed), Ok(11), Ok(13)]);
    assert_eq!(sum.add_all(&refs[..0]).get().unwrap(), []);
    let many = sum.add_all((0..300).map(|_| refs[0].clone())).get().unwrap();
    assert!(many.into_iter().eq((14..314).map(Ok)));
}
