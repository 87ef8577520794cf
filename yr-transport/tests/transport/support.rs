use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use ascend_tensor::{DType, Tensor};
use yr_transport::{
    Client, ClientOptions, Error, ErrorKind, Format, PutOptions, Worker, WorkerOptions,
};

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);

/// For the tests that leave their worker well and nearly empty.
pub(crate) static SHARED: LazyLock<Worker> = LazyLock::new(|| worker(8192));

pub(crate) fn worker(size_mb: u64) -> Worker {
    WorkerOptions::new().size_mb(size_mb).start().unwrap()
}

pub(crate) fn wait_for_restart(worker: &Worker, restarts: u64) {
    testkit::wait_until("the worker is back", || {
        let stats = worker.stats();
        stats.restarts == restarts && stats.pid.is_some()
    });
}

pub(crate) fn patient(worker: &Worker) -> ClientOptions {
    ClientOptions::new(worker.address()).timeout(testkit::PATIENCE)
}

pub(crate) fn patient_from_env() -> Client {
    ClientOptions::from_env().unwrap().timeout(testkit::PATIENCE).connect().unwrap()
}

/// For the tests that wait for a timeout. Their frozen workers hold up this process's one connecting
/// thread, so on a busy machine a first try can take longer than that.
pub(crate) fn hasty(worker: &Worker) -> Client {
    let options = ClientOptions::new(worker.address()).timeout(TIMEOUT);
    options.connect().or_else(|_| options.connect()).unwrap()
}

pub(crate) fn client() -> Client {
    patient(&SHARED).connect().unwrap()
}

/// A command that runs the calling test again, with a [`testkit::role`].
pub(crate) fn this_test() -> Command {
    testkit::test_as(std::thread::current().name().unwrap(), "child")
}

pub(crate) fn assert_passes(mut test: Command) {
    let output = test.output().unwrap();
    let [out, errors] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && out.contains(" 1 passed"), "{}{out}{errors}", output.status);
}

pub(crate) fn bytes_under(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_under(&entry.path())).sum(),
        Err(_) => fs::metadata(path).map_or(0, |file| file.len()),
    }
}

/// An address where nothing listens, and the socket that keeps it so.
pub(crate) fn closed_port(listener: &TcpListener) -> (SocketAddr, TcpStream) {
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (socket.local_addr().unwrap(), socket)
}

/// Keeps even a tiny object out of its handle.
pub(crate) fn stored() -> PutOptions {
    PutOptions::new().inline_limit(0)
}

/// Puts about `mib` MiB in small values, which fit however the store's free memory is split up.
pub(crate) fn fill_store(client: &Client, mib: usize) -> Result<(), Error> {
    let tensors = vec![pattern(0, DType::U8, &[4 * MIB - (64 << 10)]); mib / 4];
    client.put_with(&tensors, &PutOptions::new().format(Format::Upstream))?.release()
}

/// A tensor whose bytes depend on `seed` and on their place.
pub(crate) fn pattern(seed: usize, dtype: DType, shape: &[usize]) -> Tensor {
    // A prime, so that no shift by whole lines, pages or blocks goes unseen.
    const PERIOD: usize = 4099;
    let mut tensor = Tensor::zeros(dtype, shape).unwrap();
    let bytes = tensor.as_bytes_mut().unwrap();
    let byte = |at: usize| ((at + 1).wrapping_mul(2 * seed + 0x9E37_79B1) >> 7) as u8 ^ seed as u8;
    let period: Vec<u8> = (0..PERIOD.min(bytes.len())).map(byte).collect();
    bytes.chunks_mut(PERIOD).for_each(|chunk| chunk.copy_from_slice(&period[..chunk.len()]));
    tensor
}

pub(crate) fn patterns(seed: usize, count: usize, bytes: usize) -> Vec<Tensor> {
    (0..count).map(|index| pattern(seed * 1_000_003 + index, DType::U8, &[bytes])).collect()
}

/// Every dtype, a scalar, empty tensors, many dimensions, and awkward names.
pub(crate) fn zoo() -> Vec<(String, Tensor)> {
    let dtypes = DType::ALL.iter().map(|&dtype| (dtype.name(), dtype, &[3, 5][..]));
    let odd = [
        ("", DType::F64, &[][..]),
        ("empty", DType::F32, &[0]),
        ("权重/层 0.é\n", DType::BF16, &[4, 0, 7]),
        ("deep", DType::I16, &[1, 2, 1, 2, 1, 2, 1, 300]),
    ];
    let all = dtypes.chain(odd).enumerate();
    all.map(|(seed, (name, dtype, shape))| (name.to_owned(), pattern(seed, dtype, shape))).collect()
}

#[track_caller]
pub(crate) fn assert_same<'a>(actual: &[Tensor], expected: impl IntoIterator<Item = &'a Tensor>) {
    let expected: Vec<&Tensor> = expected.into_iter().collect();
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()));
        let on_cpu = if actual.is_cpu() { actual.clone() } else { actual.to_cpu().unwrap() };
        assert!(
            on_cpu.as_bytes().unwrap() == expected.as_bytes().unwrap(),
            "tensor {index} differs"
        );
    }
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.err().expect("the call should fail");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
