//! Send and receive among the threads of one process.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use ascend_tensor::{DType, Tensor};
use ray_ascend_weights::internals::{
    Binding, Means, Receiver, Receiving, Sender, Sending, Ticket, Workers,
};
use ray_ascend_weights::{Layout, Piece, Publisher, Puller, ReceiveOptions, Route, SendOptions};
use testkit::wait_until;
use yr_transport::{Client, ErrorKind, Result};

use crate::support::*;

type Outcomes = (Vec<Result<()>>, Vec<Result<u64>>);

fn trainers<const N: usize>(name: &str) -> [Trainer; N] {
    Trainer::all(&client(), name, &small_llama().checkpoint())
}

fn workers<const N: usize>(name: &str) -> [Reader; N] {
    let layout = |rank| small_llama().vllm(rank, N).unwrap();
    std::array::from_fn(|rank| Reader::new(&client(), name, layout(rank), DType::BF16))
}

/// `change` is given each trainer's rank and its usual options.
fn exchange(
    trainers: &mut [Trainer],
    workers: &mut [Reader],
    version: u64,
    change: impl Fn(usize, SendOptions) -> SendOptions + Sync,
) -> Outcomes {
    let (senders, receivers) = (trainers.len(), workers.len());
    thread::scope(|scope| {
        let received =
            scope.spawn(|| each_at_once(workers, |rank, one| one.receive(rank, receivers)));
        let sent = each_at_once(trainers, |rank, one| {
            one.send(version, &change(rank, sending(rank, senders, receivers)))
        });
        (sent, received.join().unwrap())
    })
}

#[track_caller]
fn sync(trainers: &mut [Trainer], workers: &mut [Reader], version: u64, avoided: Option<Route>) {
    let avoid = |_, options| avoided.into_iter().fold(options, SendOptions::avoid);
    let (sent, received) = exchange(trainers, workers, version, avoid);
    sent.into_iter().for_each(Result::unwrap);
    for (worker, received) in workers.iter().zip(received) {
        assert_eq!((received.unwrap(), worker.puller.version()), (version, Some(version)));
        assert!(worker.holds(Values::new(version)));
    }
}

#[track_caller]
fn assert_all_fail((sent, received): Outcomes, words: &str) {
    let outcomes = sent.into_iter().chain(received.into_iter().map(|one| one.map(drop)));
    outcomes.for_each(|outcome| assert_fails(outcome, ErrorKind::InvalidInput, words));
}

#[test]
fn shards_reach_slices_by_the_ring_and_by_the_store_with_one_plan() {
    let (mut trainers, mut workers) = (trainers::<3>("routes"), workers::<4>("routes"));
    for (version, avoided) in [(1, None), (2, Some(Route::Ring)), (3, None)] {
        sync(&mut trainers, &mut workers, version, avoided);
    }
    let stats = workers.each_ref().map(|worker| worker.puller.stats());
    for (stats, routes) in stats.iter().map(|stats| (stats, stats.bytes_by_route)) {
        assert_eq!((stats.plans, stats.writes, routes.ring), (1, 3, 2 * routes.store));
        assert_eq!(stats.bytes_read, routes.ring + routes.store);
    }
    let sent: u64 = trainers.iter().map(|trainer| trainer.publisher.bytes_sent().ring).sum();
    assert_eq!(sent, stats.iter().map(|stats| stats.bytes_by_route.ring).sum::<u64>());
}

#[test]
fn many_slots_reach_transposed_columns_and_a_trainer_may_have_nothing_to_give() {
    let checkpoint = matrices(3, [2050, 1500]);
    let layout = |name: &str, rows, columns: std::ops::Range<usize>| {
        let (mut layout, shape) = (Layout::new(), [columns.len(), rows]);
        let piece = Piece::of(name, [2050, 1500]).narrow(0, 0..rows).narrow(1, columns);
        layout.insert("turned", shape, [piece.axes([1, 0])]).unwrap();
        layout
    };
    let layouts = [whole(&checkpoint), layout("w1", 2050, 7..1403), layout("w2", 3, 0..1)];
    let mut workers = layouts.map(|layout| Reader::new(&client(), "slots", layout, DType::BF16));
    let mut trainers = Trainer::all::<2>(&client(), "slots", &checkpoint);
    sync(&mut trainers, &mut workers, 1, None);
    sync(&mut trainers, &mut workers, 2, Some(Route::Ring));
}

#[test]
fn a_model_that_is_larger_than_the_store_passes_through_it_and_leaves_nothing() {
    let (store, checkpoint) = (store(16), matrices(3, [2048, 2048]));
    let client = connect(store.address());
    let mut trainers = Trainer::all::<1>(&client, "large", &checkpoint);
    let mut replicas =
        [(); 2].map(|()| Reader::new(&client, "large", whole(&checkpoint), DType::BF16));
    sync(&mut trainers, &mut replicas, 1, Some(Route::Ring));
    wait_until("the buckets are freed", || client.stats().objects_owned == 0);
}

#[test]
fn one_refusal_fails_the_call_everywhere_before_anything_is_written() {
    let (mut trainers, mut workers) = (trainers::<2>("refused"), workers::<2>("refused"));
    sync(&mut trainers, &mut workers, 1, None);
    let only = |odd: usize, change: fn(SendOptions) -> SendOptions| {
        move |rank, options| if rank == odd { change(options) } else { options }
    };
    let bad_cast: fn(_) -> _ = |options: SendOptions| options.cast(DType::I8);
    assert_all_fail(exchange(&mut trainers, &mut workers, 2, only(1, bad_cast)), "is cast to int8");
    assert_all_fail(exchange(&mut trainers, &mut workers, 3, only(0, bad_cast)), "is cast to int8");
    let no_cast = only(1, |_| SendOptions::new(1, 2, 2));
    assert_all_fail(exchange(&mut trainers, &mut workers, 4, no_cast), "Ask for a cast");

    let spare = Tensor::zeros(DType::BF16, &[3]).unwrap();
    workers[1].model.insert("spare".into(), spare.clone());
    assert_all_fail(exchange(&mut trainers, &mut workers, 5, |_, same| same), "has a clone");
    drop(spare);
    assert_all_fail(exchange(&mut trainers, &mut workers, 6, |_, same| same), "no source holds");
    workers[1].model.remove("spare");
    assert!(workers.iter().all(|one| one.puller.version() == Some(1) && one.holds(Values::new(1))));
    sync(&mut trainers, &mut workers, 7, None);
}

#[test]
fn a_workers_refusal_fails_trainers_that_come_later_unless_it_has_tried_again() {
    let (mut trainers, mut workers) = (trainers::<1>("early"), workers::<1>("early"));
    sync(&mut trainers, &mut workers, 1, None);
    let refuse = |worker: &mut Reader| {
        worker.puller.refuse_receive(&client(), "asleep", &ReceiveOptions::new(0, 1))
    };
    refuse(&mut workers[0]);
    assert_fails(trainers[0].send(2, &sending(0, 1, 1)), ErrorKind::InvalidInput, "asleep");
    refuse(&mut workers[0]);
    let (worker, brief) = (&mut workers[0], ReceiveOptions::new(0, 1).wait(Duration::ZERO));
    assert_fails(
        worker.puller.receive(&client(), &mut worker.model, &brief),
        ErrorKind::TimedOut,
        "no trainer",
    );
    let unheard = trainers[0].send(3, &sending(0, 1, 1).wait(Duration::from_secs(2)));
    assert_fails(unheard, ErrorKind::TimedOut, "worker 0 did not come");
    assert_fails(
        trainers[0].send(4, &sending(0, 1, 1 << 30)),
        ErrorKind::InvalidInput,
        "Give 1 to",
    );
    sync(&mut trainers, &mut workers, 5, None);
}

#[test]
fn of_two_driven_calls_that_cross_the_lower_fails_at_once_on_both_sides() {
    let store = || Ok(client());
    let means = Means { store: &store, hccl_device: None, wait: testkit::PATIENCE, deadline: None };
    let (sent, mut got) =
        (Tensor::from_owner(vec![7; 3]), Tensor::from_owner(vec![0; 3]).duplicate().unwrap());
    let binding = Binding::new(&Layout::new(), &[("w", &sent)]).unwrap();
    let (mut sender, mut receiver) = (Sender::default(), Receiver::new("127.0.0.1").unwrap());
    let (addresses, mut last) = ([receiver.address()], Ticket::default());
    for worker_begins_with_higher in [false, true] {
        let lower = last.next();
        last = lower.next();
        let calls = if worker_begins_with_higher { [last, lower] } else { [lower, last] };
        let send = |call| {
            let workers = Workers::At(&addresses);
            let sending = Sending {
                call,
                version: 1,
                rank: 0,
                trainers: 1,
                workers,
                cast: None,
                avoided: &[],
                most_bytes: 64,
                grace: Duration::ZERO,
            };
            sender
                .send(sending, means, &binding, &[&sent], || Ok(()))
                .is_ok_and(|lost| lost.is_empty())
        };
        let receive = |call| {
            let receiving = Receiving { call: Some(call), workers: 1, ..Receiving::default() };
            receiver.receive(
                receiving,
                means,
                &binding,
                &mut [&mut got],
                &mut Default::default(),
                || Ok(()),
            )
        };
        let (sends, receives) = thread::scope(|scope| {
            let sends = scope.spawn(|| [calls[1], calls[0]].map(send));
            let receives = calls.map(receive);
            (sends.join().unwrap(), receives)
        });
        assert_eq!(sends, [!worker_begins_with_higher, worker_begins_with_higher]);
        let failed = receives.into_iter().nth(worker_begins_with_higher.into()).unwrap();
        assert_fails(failed, ErrorKind::InvalidInput, "has taken over");
        assert_eq!(got.as_bytes().unwrap(), [7; 3]);
    }
}

#[test]
fn ranks_that_disagree_about_the_version_or_the_workers_are_refused() {
    let (mut trainers, [mut worker]) = (trainers::<2>("discord"), workers("discord"));
    thread::scope(|scope| {
        let received = scope.spawn(|| worker.receive(0, 1));
        let sent =
            each_at_once(&mut trainers, |rank, one| one.send(rank as u64, &sending(rank, 2, 1)));
        assert_all_fail((sent, vec![received.join().unwrap()]), "rank 1 names version 1");
    });
    thread::scope(|scope| {
        let received = scope.spawn(|| worker.receive(0, 2));
        let sent = each_at_once(&mut trainers, |rank, one| one.send(2, &sending(rank, 2, 1)));
        assert_all_fail((sent, vec![received.join().unwrap()]), "but this one counts 2");
    });
    assert_eq!(worker.puller.stats().writes, 0);
}

#[test]
fn a_tied_head_that_was_trained_apart_is_refused() {
    let (tied, embedding) = (Piece::of("embedding", [2, 2]), [1f32, 2.0, 3.0, 4.0]);
    let mut layout = Layout::new();
    layout.insert("both", [2, 2], [tied.clone(), tied.tied("head")]).unwrap();
    let (mut trainer, mut worker) =
        (Publisher::new("tied", Layout::new()), Puller::new("tied", layout));
    let mut both = Tensor::zeros(DType::F32, &[2, 2]).unwrap();
    let mut send = |head: [f32; 4]| {
        let [embedding, head] =
            [embedding, head].map(|one| Tensor::from_slice(&one, &[2, 2]).unwrap());
        let (named, options) =
            ([("embedding", &embedding), ("head", &head)], ReceiveOptions::new(0, 1));
        thread::scope(|scope| {
            let received =
                scope.spawn(|| worker.receive(&client(), [("both", &mut both)], &options));
            (
                vec![trainer.send(&client(), 1, named, &sending(0, 1, 1))],
                vec![received.join().unwrap()],
            )
        })
    };
    assert!(matches!(send(embedding), (sent, received) if sent[0].is_ok() && received[0].is_ok()));
    assert_all_fail(send([1.0, 2.0, 3.0, 5.0]), "is tied to");
    assert_eq!(both.to_vec::<f32>().unwrap(), embedding);
}

#[test]
fn whoever_is_missing_is_named_and_a_late_worker_is_still_served() {
    let (mut trainers, mut workers) = (trainers::<1>("late"), workers::<2>("late"));
    let brief = Duration::from_millis(300);
    let [first, second] = &mut workers;
    let alone =
        first.puller.receive(&client(), &mut first.model, &ReceiveOptions::new(0, 2).wait(brief));
    assert_fails(alone, ErrorKind::TimedOut, "no trainer sent");
    let unheard = trainers[0].send(1, &sending(0, 1, 2).wait(brief));
    assert_fails(unheard, ErrorKind::TimedOut, "workers [0, 1] did not get it");

    // The call that has just ended is no concern of this one.
    thread::scope(|scope| {
        let sent = scope.spawn(|| trainers[0].send(2, &sending(0, 1, 2)));
        assert_eq!([first.receive(0, 2).unwrap(), second.receive(1, 2).unwrap()], [2, 2]);
        sent.join().unwrap().unwrap();
    });
    assert!(workers.iter().all(|worker| worker.holds(Values::new(2))));
}

#[test]
fn the_callers_deadline_ends_a_wait_on_either_side() {
    let ([mut trainer], [mut worker]) = (trainers("deadline"), workers("another"));
    let soon = || -> Client { client().with_deadline(Instant::now() + Duration::from_millis(500)) };
    trainer.client = soon();
    assert_eq!(trainer.send(1, &sending(0, 1, 1)).unwrap_err().kind(), ErrorKind::TimedOut);
    worker.client = soon();
    assert_eq!(worker.receive(0, 1).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn sends_and_pulls_of_deltas_take_turns_and_a_stray_caller_changes_nothing() {
    let [trainer] = trainers("turns");
    let (mut trainers, mut workers) =
        ([trainer.with(|options| options.deltas(true))], workers::<1>("turns"));
    let values = |step| Values::new(9).after(step, 1);
    trainers[0].publish(1, values(0));
    workers[0].expect(1, values(0));
    thread::scope(|scope| {
        let received = scope.spawn(|| workers[0].receive(0, 1));
        let post = || value(&client(), "turns", "send-worker-0");
        wait_until("the worker listens", || post().is_some());
        let mut stray = TcpStream::connect(post().unwrap()["tcp"].as_str().unwrap()).unwrap();
        stray.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        trainers[0].send(2, &sending(0, 1, 1)).unwrap();
        assert_eq!(received.join().unwrap().unwrap(), 2);
    });
    assert!(workers[0].holds(Values::new(2)));
    trainers[0].publish(3, values(1));
    workers[0].expect(3, values(1));
}
