use std::sync::Barrier;
use std::time::Duration;

use ray_actor::{ActorId, Context, ErrorKind, actor, remote};
use testkit::{PATIENCE, PanickingWaker, wait_until};

use crate::support::{Counter, CounterHandle, Record, ray, variable};

#[test]
fn values_refs_and_handles_are_arguments() {
    let (first, second) =
        (Counter::remote(40).spawn(ray()).unwrap(), Counter::remote(0).spawn(ray()).unwrap());
    let forty_one = first.add(1);
    assert_eq!(second.add(&forty_one).get().unwrap(), 41);
    assert_eq!(second.add(ray().put(&9).unwrap()).get().unwrap(), 50);
    assert_eq!(first.add_to(&second, 50).get().unwrap(), 100);
    assert_eq!(futures_executor::block_on(async { first.add(forty_one).await }).unwrap(), 82);

    // An empty argument would kill the actor if it travelled as no bytes.
    let record = Record {
        name: "权重".into(),
        scores: [("a".into(), Some(0.5)), (String::new(), None)].into(),
    };
    assert_eq!(first.echo(&record, (), "").get().unwrap(), (record, String::new()));

    let large = "0123456789".repeat(2_000_000);
    assert!(first.repeat(&large, 1).get().unwrap() == large);
}

#[test]
fn calls_run_in_order_and_can_be_waited_for() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    let mut refs: Vec<_> = (0..100).map(|_| counter.add(1)).collect();
    refs.extend([counter.sleep(PATIENCE), refs[0].clone()]);
    let ready = ray().wait(&refs, 101, PATIENCE).unwrap();
    assert_eq!(ready, (0..100).chain([101]).collect::<Vec<_>>());
    assert!(refs[..100].iter().map(|count| count.get().unwrap()).eq(1..=100));

    assert!(!refs[100].is_ready());
    assert_eq!(
        refs[100].get_timeout(Duration::from_millis(50)).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    assert_eq!(ray().wait(&refs[100..101], 1, Duration::from_millis(50)).unwrap(), [0; 0]);
    counter.kill().unwrap();
}

#[test]
fn a_waker_that_panics_strands_no_other_task() {
    let counter = Counter::remote(0).spawn(ray()).unwrap();
    let mut futures = [(); 2].map(|()| counter.sleep(PATIENCE).into_future());
    let wakers = futures.each_mut().map(PanickingWaker::given_to);
    counter.kill().unwrap();
    wait_until("both are woken", || wakers.iter().all(|waker| waker.was_woken()));
}

#[remote]
fn sum(numbers: &[u32]) -> u32 {
    numbers.iter().sum()
}

#[remote]
fn whereabouts() -> (Option<ActorId>, String) {
    let context = Context::current().unwrap();
    (context.actor_id().unwrap(), context.ray().node_address().to_owned())
}

#[test]
fn functions_run_alone_or_in_an_actor() {
    assert_eq!(sum::remote(vec![1, 2, 3]).submit(ray()).get().unwrap(), 6);
    assert_eq!(whereabouts::remote().submit(ray()).get().unwrap(), (None, "127.0.0.1".into()));
    assert!(Context::current().is_none());

    let text = "$HOME ${PATH} 'a b' \"c\" `id`\n";
    let counter = Counter::remote(0).env("GREETING", text).spawn(ray()).unwrap();
    assert_eq!(whereabouts::remote().run_in(&counter).get().unwrap().0, Some(counter.id()));
    assert_eq!(variable::remote("GREETING").run_in(&counter).get().unwrap().unwrap(), text);
}

#[test]
fn a_named_actor_is_found_and_its_name_is_not_given_twice() {
    assert!(ray().named_actor::<CounterHandle>("tally").unwrap().is_none());
    drop(Counter::remote(7).name("tally").spawn(ray()).unwrap());
    let found: CounterHandle = ray().named_actor("tally").unwrap().unwrap();
    assert_eq!(found.add(1).get().unwrap(), 8);
    assert_eq!(
        Counter::remote(0).name("tally").spawn(ray()).unwrap_err().kind(),
        ErrorKind::NameTaken
    );

    let mistaken: MeetingHandle = ray().named_actor("tally").unwrap().unwrap();
    assert_eq!(mistaken.attend().get().unwrap_err().kind(), ErrorKind::InvalidInput);
    found.kill().unwrap();
}

struct Meeting(Barrier);

#[actor(concurrency = 4)]
impl Meeting {
    fn new() -> Self {
        Self(Barrier::new(4))
    }

    fn attend(&self) -> bool {
        self.0.wait().is_leader()
    }
}

#[test]
fn a_concurrent_actor_runs_calls_at_once() {
    let meeting = Meeting::remote().spawn(ray()).unwrap();
    let calls = [(); 4].map(|()| meeting.attend());
    assert_eq!(calls.iter().filter(|call| call.get_timeout(PATIENCE).unwrap()).count(), 1);
}
