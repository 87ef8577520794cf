//! Some rows of a batch, and many objects at once.

use ascend_tensor::{DType, Tensor};
use yr_transport::{
    Client, ClientOptions, ErrorKind, Format, Owner, PutOptions, Row, Selection, Tensors,
    WorkerOptions,
};

use crate::peer::connect_to;
use crate::support::*;

/// Dense and ragged columns, with rows of about `bytes`. Every fifth ragged row is empty.
fn batch(seed: usize, rows: usize, bytes: usize) -> Tensors {
    let mut offsets = vec![0i64];
    (0..rows).for_each(|row| offsets.push(offsets[row] + (row % 5 * bytes / 16) as i64));
    Tensors::new(&[
        ("dense", pattern(seed, DType::F32, &[rows, bytes / 4])),
        ("step", pattern(seed + 1, DType::I64, &[])),
        ("tokens:values", pattern(seed + 2, DType::I32, &[offsets[rows] as usize, 2])),
        ("tokens:offsets", Tensor::from_vec(offsets, &[rows + 1]).unwrap()),
        ("rewards", pattern(seed + 3, DType::BF16, &[rows])),
    ])
    .unwrap()
}

#[track_caller]
fn assert_row(got: &Tensors, place: usize, sent: &Tensors, row: usize) {
    let row_of = |batch: &Tensors, row| {
        let dense = |name: &str| batch[name].slice(row..=row).unwrap();
        [dense("dense"), dense("rewards"), batch.ragged("tokens").unwrap().row(row).unwrap()]
    };
    assert_same(&row_of(got, place), &row_of(sent, row));
}

#[test]
fn rows_arrive_in_any_order_from_any_kind_of_object_on_either_host() {
    let head = worker(1024);
    let other = WorkerOptions::new().size_mb(512).join(head.metastore().unwrap()).start().unwrap();
    let [near, far] = [&head, &other].map(|one| patient(one).connect().unwrap());
    let upstream = PutOptions::new().format(Format::Upstream);
    for (bytes, options) in
        [(32, &PutOptions::new()), (1024, &upstream), (16 << 10, &stored()), (MIB, &stored())]
    {
        let sent = batch(bytes, 40, bytes);
        let owner = near.put_with(&sent, options).unwrap();
        for rows in [vec![], vec![39, 0, 2, 2, 17], (10..30).collect()] {
            for reader in [&near, &far] {
                let got = reader.get_rows(owner.handle(), &rows).unwrap();
                assert_eq!(got.ragged("tokens").unwrap().len(), rows.len());
                assert_same(&[got["step"].clone()], [&sent["step"]]);
                rows.iter()
                    .enumerate()
                    .for_each(|(place, &row)| assert_row(&got, place, &sent, row));
                got.into_vec().iter_mut().for_each(|one| one.as_bytes_mut().unwrap().fill(0));
            }
        }
        assert_fails(far.get_rows(owner.handle(), &[40]), ErrorKind::InvalidInput, "no row 40");
    }
}

/// Each tenant has an arena of its own, which a client maps at its first use.
#[test]
fn an_arena_that_cannot_be_mapped_is_an_error_but_no_loss() {
    let sent = batch(1, 8, MIB);
    let connect = |options: ClientOptions| options.tenant("rows").connect().unwrap();
    if testkit::role().is_none() {
        let worker = worker(4096);
        let owner = connect(patient(&worker)).put_with(&sent, &stored()).unwrap();
        let mut reader = connect_to(this_test(), worker.address());
        reader.env("HANDLE", serde_json::to_string(owner.handle()).unwrap());
        return assert_passes(reader);
    }
    let handle = serde_json::from_str(&std::env::var("HANDLE").unwrap()).unwrap();
    let client = connect(ClientOptions::from_env().unwrap().timeout(testkit::PATIENCE));
    let limit_addresses = |rlim_cur| {
        let limit = libc::rlimit { rlim_cur, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it only reads `limit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    };
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.split_whitespace().skip_while(|word| *word != "VmSize:").nth(1).unwrap();
    // Room for new threads, but not for the store.
    limit_addresses(kib.parse::<u64>().unwrap() * 1024 + (2 << 30));
    assert_fails(client.get_rows(&handle, &[3]), ErrorKind::Other, "cannot map");
    assert_fails(client.get(&handle), ErrorKind::Other, "cannot map");
    limit_addresses(libc::RLIM_INFINITY);
    assert_row(&client.get_rows(&handle, &[3]).unwrap(), 0, &sent, 3);
}

#[test]
#[ignore = "slow"]
fn only_about_the_rows_bytes_cross_between_hosts() {
    // It counts the bytes of the loopback, so it needs one of its own.
    if testkit::role().is_none() {
        let [host, _other] = testkit::two_hosts();
        return assert_passes(host.adopt(this_test()));
    }
    let crossed = || {
        let table = std::fs::read_to_string("/proc/self/net/dev").unwrap();
        let (_, counts) = table.split_once("lo:").unwrap();
        counts.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let head = worker(1024);
    let other = WorkerOptions::new().size_mb(512).join(head.metastore().unwrap()).start().unwrap();
    let [near, far] = [&head, &other].map(|one| patient(one).connect().unwrap());
    let sent = batch(1, 512, 32 << 10);
    let (owner, rows) = (near.put(&sent).unwrap(), Vec::from_iter((3..512).step_by(8)));
    let before = crossed();
    let got = far.get_rows(owner.handle(), &rows).unwrap();
    let bytes = crossed() - before;
    assert_row(&got, 63, &sent, 507);
    assert!(
        (got.byte_len()..got.byte_len() * 5 / 4).contains(&bytes),
        "{bytes} for {}",
        got.byte_len()
    );
}

#[test]
fn many_objects_share_their_requests_and_can_be_gathered() {
    let head = worker(1024);
    let other = WorkerOptions::new().size_mb(512).join(head.metastore().unwrap()).start().unwrap();
    let [near, far] = [&head, &other].map(|one| patient(one).connect().unwrap());
    let sent = Vec::from_iter((0..200).map(|seed| batch(seed, 3, 8 << 10)));
    let mut owners = Vec::from_iter(sent.iter().map(|one| near.put(one).unwrap()));
    let handles = Vec::from_iter(owners.iter().map(|owner| owner.handle().clone()));
    let rows = Vec::from_iter((0..200).rev().map(|object| Row { object, index: object % 3 }));
    let selections =
        ["dense", "tokens", "rewards"].map(|column| Selection { column, rows: Some(&rows) });
    for reader in [&near, &far] {
        let requests = reader.stats().requests;
        for (got, sent) in reader.get_many_writable(&handles).unwrap().iter().zip(&sent) {
            assert!(got.as_slice().iter().all(Tensor::is_writable));
            assert_same(got.as_slice(), sent.as_slice());
        }
        let got = reader.gather(&handles, &selections).unwrap();
        for (place, row) in rows.iter().enumerate() {
            assert_row(&got, place, &sent[row.object], row.index);
        }
        assert!(reader.stats().requests <= requests + 2);
    }
    owners.remove(77).release().unwrap();
    for reader in [&near, &far] {
        assert_fails(reader.get_many(&handles), ErrorKind::Expired, "not in the store");
    }
}

#[test]
fn columns_that_do_not_fit_together_are_refused_by_name() {
    let client: Client = client();
    let put = |tensors: &[(&str, Tensor)]| -> Owner { client.put(tensors).unwrap() };
    let refused = |result, words| assert_fails::<Tensors>(result, ErrorKind::InvalidInput, words);
    let of = |rows| pattern(1, DType::F32, &[rows, 2]);

    let uneven = put(&[("a", of(3)), ("b", of(4))]);
    refused(client.get_rows(uneven.handle(), &[0]), r#""b" has 4 rows, but "a" has 3"#);
    let offsets = Tensor::from_vec(vec![0i64, 9, 2], &[3]).unwrap();
    let wrong = put(&[("x:values", of(3)), ("x:offsets", offsets)]);
    refused(client.get_rows(wrong.handle(), &[0]), r#"row 0 of "x" runs from 0 to 9"#);
    let floats = put(&[("x:values", of(3)), ("x:offsets", of(2))]);
    refused(client.get_rows(floats.handle(), &[0]), "int64");

    let wider = put(&[("a", pattern(1, DType::F32, &[3, 5]))]);
    let gather = |object| {
        let rows = [Row { object: 0, index: 0 }, Row { object, index: 0 }];
        client.gather(
            &[uneven.handle(), wider.handle()],
            &[Selection { column: "a", rows: Some(&rows) }],
        )
    };
    refused(gather(1), "dense float32[2] in one object, but dense float32[5]");
    refused(gather(2), "no object 2");
}
