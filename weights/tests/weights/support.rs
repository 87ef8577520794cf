use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use ascend_tensor::trial::FastRoute;
use ascend_tensor::{DType, Device, DeviceIndex, Tensor, bf16, f16};
use ray_ascend_weights::{
    Layout, LocalTensor, ModelConfig, PublishOptions, Publisher, PullOptions, Puller,
    ReceiveOptions, SendOptions,
};
use testkit::Process;
use yr_transport::{Client, ClientOptions, ErrorKind, Result, Worker, WorkerOptions};

pub(crate) type Model = BTreeMap<String, Tensor>;

pub(crate) static STORE: LazyLock<Worker> = LazyLock::new(|| store(2048));

pub(crate) fn store(size_mb: u64) -> Worker {
    WorkerOptions::new().size_mb(size_mb).start().unwrap()
}

/// A worker of `head`'s cluster, which stands for another host.
pub(crate) fn store_beside(head: &Worker, size_mb: u64) -> Worker {
    WorkerOptions::new().size_mb(size_mb).join(head.metastore().unwrap()).start().unwrap()
}

pub(crate) fn connect(address: impl ToString) -> Client {
    ClientOptions::new(address).timeout(testkit::PATIENCE).connect().unwrap()
}

pub(crate) fn client() -> Client {
    static CLIENT: LazyLock<Client> = LazyLock::new(|| connect(STORE.address()));
    CLIENT.clone()
}

pub(crate) fn npu() -> Device {
    sdk_loader::set_variable("RAY_ASCEND_SIM", "1");
    Device::open(DeviceIndex(0)).unwrap()
}

/// For a test that counts calls or bytes.
pub(crate) fn try_routes(device: Device) {
    FastRoute::LOCAL.into_iter().for_each(|route| drop(route.try_now(device)));
    device.release_cached_memory();
}

/// Fewer key-value heads than some tensor-parallel sizes, and sizes that three ranks split
/// unevenly.
pub(crate) fn small_llama() -> ModelConfig {
    let config = r#"{"model_type": "qwen2", "hidden_size": 40, "intermediate_size": 52,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "vocab_size": 70, "tie_word_embeddings": true}"#;
    ModelConfig::from_json(config).unwrap()
}

/// A checkpoint whose every element follows from its name and place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Values {
    seed: u64,
    /// Each is another seed for so many elements in a hundred, scattered.
    steps: u64,
    percent: u64,
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    bits ^ bits >> 31
}

impl Values {
    pub(crate) fn new(seed: u64) -> Self {
        Self { seed, steps: 0, percent: 0 }
    }

    pub(crate) fn after(self, steps: u64, percent: u64) -> Self {
        Self { steps, percent, ..self }
    }

    fn at(self, name: u64, element: usize) -> f32 {
        let place = mix(name ^ mix(self.seed)).wrapping_add((element as u64) << 8);
        let step = (1..=self.steps).rev().find(|step| mix(place + step) % 100 < self.percent);
        (mix(!place ^ step.unwrap_or(0)) >> 40) as f32 / 4096.0 - 2048.0
    }

    /// What a process of this layout holds, worked out element by element. Padding is zero.
    pub(crate) fn local(self, layout: &Layout, dtype: DType) -> Model {
        layout
            .tensors()
            .iter()
            .map(|one| (one.name().to_owned(), self.tensor(one, dtype)))
            .collect()
    }

    fn tensor(self, local: &LocalTensor, dtype: DType) -> Tensor {
        let mut values = vec![0.0; local.shape().iter().product()];
        // Backwards, so that the first of some tied pieces counts.
        for piece in local.pieces().iter().rev() {
            let name = piece.name().bytes().fold(0, |hash, byte| mix(hash + u64::from(byte)));
            let view = piece.view(local.shape());
            let (shape, offset, extent, strides) =
                (piece.shape(), piece.offset(), piece.extent(), &view.strides[..]);
            for mut rest in 0..extent.iter().product() {
                let (mut global, mut stride, mut place) = (0, 1, view.start);
                for axis in (0..shape.len()).rev() {
                    let at = rest % extent[axis];
                    rest /= extent[axis];
                    global += (offset[axis] + at) * stride;
                    stride *= shape[axis];
                    place += at * strides[axis];
                }
                values[place] = self.at(name, global);
            }
        }
        match dtype {
            DType::BF16 => {
                Tensor::from_vec(values.into_iter().map(bf16::from_f32).collect(), local.shape())
            }
            DType::F16 => {
                Tensor::from_vec(values.into_iter().map(f16::from_f32).collect(), local.shape())
            }
            _ => Tensor::from_vec(values, local.shape()),
        }
        .unwrap()
    }
}

pub(crate) fn on(device: Option<Device>, model: Model) -> Model {
    let Some(device) = device else { return model };
    model.into_iter().map(|(name, tensor)| (name, device.upload(&tensor).unwrap())).collect()
}

pub(crate) fn bytes(model: &Model) -> Vec<Vec<u8>> {
    model.values().map(|tensor| tensor.to_bytes().unwrap()).collect()
}

/// One rank of FSDP2, in float32.
pub(crate) struct Trainer {
    pub(crate) publisher: Publisher,
    pub(crate) layout: Layout,
    pub(crate) options: PublishOptions,
    pub(crate) device: Option<Device>,
    pub(crate) client: Client,
}

impl Trainer {
    pub(crate) fn all<const N: usize>(
        client: &Client,
        name: &str,
        checkpoint: &[(String, Vec<usize>)],
    ) -> [Self; N] {
        std::array::from_fn(|rank| {
            let layout = Layout::fsdp2(checkpoint.to_vec(), rank, N).unwrap();
            let (publisher, client) = (Publisher::new(name, layout.clone()), client.clone());
            Self { publisher, layout, options: patient_rank(rank, N), device: None, client }
        })
    }

    pub(crate) fn with(self, change: impl FnOnce(PublishOptions) -> PublishOptions) -> Self {
        Self { options: change(self.options), ..self }
    }

    pub(crate) fn in_attempt(self, attempt: u64) -> Self {
        self.with(|options| options.attempt(attempt))
    }

    pub(crate) fn try_publish(&mut self, version: u64, values: Values) -> Result<()> {
        let shards = on(self.device, values.local(&self.layout, DType::F32));
        self.publisher.publish(&self.client, version, &shards, &self.options)
    }

    /// The version is also the seed of its values.
    pub(crate) fn send(&mut self, version: u64, options: &SendOptions) -> Result<()> {
        let shards = on(self.device, Values::new(version).local(&self.layout, DType::F32));
        self.publisher.send(&self.client, version, &shards, options)
    }

    #[track_caller]
    pub(crate) fn publish(&mut self, version: u64, values: Values) {
        self.try_publish(version, values).unwrap();
    }
}

#[track_caller]
pub(crate) fn publish(trainers: &mut [Trainer], version: u64, values: Values) {
    each_at_once(trainers, |_, trainer| trainer.publish(version, values));
}

/// Runs `work` on each item and its place, each on a thread of its own.
pub(crate) fn each_at_once<T: Send, R: Send>(
    items: &mut [T],
    work: impl Fn(usize, &mut T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let work = &work;
        let threads =
            items.iter_mut().enumerate().map(|(at, one)| scope.spawn(move || work(at, one)));
        Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn patient_rank(rank: usize, world_size: usize) -> PublishOptions {
    PublishOptions::new(rank, world_size).cast(DType::BF16).wait(testkit::PATIENCE)
}

pub(crate) fn sending(rank: usize, trainers: usize, workers: usize) -> SendOptions {
    SendOptions::new(rank, trainers, workers).cast(DType::BF16).wait(testkit::PATIENCE)
}

/// Runs the calling test again, in this role.
pub(crate) fn child_as(role: &str) -> Process {
    Process::spawn(testkit::test_as(thread::current().name().unwrap(), role))
}

pub(crate) fn small_checkpoint() -> Vec<(String, Vec<usize>)> {
    matrices(2, [7, 9])
}

pub(crate) fn small_trainers<const N: usize>(name: &str) -> [Trainer; N] {
    Trainer::all(&client(), name, &small_checkpoint())
}

pub(crate) fn small_reader(name: &str) -> Reader {
    Reader::new(&client(), name, whole(&small_checkpoint()), DType::BF16)
}

/// An inference worker.
pub(crate) struct Reader {
    pub(crate) puller: Puller,
    pub(crate) model: Model,
    layout: Layout,
    dtype: DType,
    pub(crate) client: Client,
}

impl Reader {
    pub(crate) fn new(client: &Client, name: &str, layout: Layout, dtype: DType) -> Self {
        let zeros =
            |one: &LocalTensor| (one.name().to_owned(), Tensor::zeros(dtype, one.shape()).unwrap());
        let model = layout.tensors().iter().map(zeros).collect();
        Self {
            puller: Puller::new(name, layout.clone()),
            model,
            layout,
            dtype,
            client: client.clone(),
        }
    }

    pub(crate) fn on(self, device: Option<Device>) -> Self {
        Self { model: on(device, self.model), ..self }
    }

    pub(crate) fn pull_with(&mut self, options: PullOptions) -> Result<u64> {
        self.puller.pull(&self.client, &mut self.model, &options)
    }

    pub(crate) fn pull(&mut self) -> Result<u64> {
        self.pull_with(at_once())
    }

    pub(crate) fn receive(&mut self, rank: usize, workers: usize) -> Result<u64> {
        let options = ReceiveOptions::new(rank, workers).wait(testkit::PATIENCE);
        self.puller.receive(&self.client, &mut self.model, &options)
    }

    pub(crate) fn holds(&self, values: Values) -> bool {
        bytes(&self.model) == bytes(&values.local(&self.layout, self.dtype))
    }

    /// Expects the newest version to be this one, and gives the bytes that it took.
    #[track_caller]
    pub(crate) fn expect(&mut self, version: u64, values: Values) -> usize {
        let before = self.puller.stats().bytes_read;
        assert_eq!(self.pull().unwrap(), version);
        assert!(self.holds(values) && self.puller.version() == Some(version));
        (self.puller.stats().bytes_read - before) as usize
    }

    pub(crate) fn byte_len(&self) -> usize {
        self.model.values().map(Tensor::byte_len).sum()
    }
}

/// As a team of one, which may take the newest whatever it holds.
pub(crate) fn at_once() -> PullOptions {
    PullOptions::new().wait(Duration::ZERO).team("alone", 0, 1)
}

pub(crate) fn patiently() -> PullOptions {
    at_once().wait(testkit::PATIENCE)
}

pub(crate) fn matrices(count: usize, shape: [usize; 2]) -> Vec<(String, Vec<usize>)> {
    (0..count).map(|number| (format!("w{number}"), shape.to_vec())).collect()
}

pub(crate) fn whole(checkpoint: &[(String, Vec<usize>)]) -> Layout {
    Layout::fsdp2(checkpoint.to_vec(), 0, 1).unwrap()
}

/// A rank's record, as any program can read it.
pub(crate) fn record(client: &Client, name: &str, rank: usize) -> Option<serde_json::Value> {
    value(client, name, rank)
}

pub(crate) fn newest_object(client: &Client, name: &str, rank: usize) -> yr_transport::Handle {
    let parts = &record(client, name, rank).unwrap()["parts"];
    handle(&parts.as_array().unwrap().last().unwrap()["part"]["object"])
}

pub(crate) fn value(
    client: &Client,
    name: &str,
    suffix: impl Display,
) -> Option<serde_json::Value> {
    let value = client.values().get(&[key(name, suffix)]).unwrap().pop()??;
    Some(serde_json::from_slice(&value).unwrap())
}

pub(crate) fn set_value(
    client: &Client,
    name: &str,
    suffix: impl Display,
    json: &serde_json::Value,
) {
    client.values().set(&key(name, suffix), json.to_string(), None).unwrap();
}

pub(crate) fn key(name: &str, suffix: impl Display) -> String {
    format!("ra-weights-{}-{suffix}", hexadecimal(name.as_bytes()))
}

pub(crate) fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat()
}

pub(crate) fn handle(json: &serde_json::Value) -> yr_transport::Handle {
    serde_json::from_value(json.clone()).unwrap()
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
