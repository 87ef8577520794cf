// Publish and pull, through the C++ header. It leaves version 1 of "policy" behind.

#include <future>
#include <numeric>

#include "expect.h"

using namespace ray_ascend;
using Floats = std::vector<float>;

// The elements of a bfloat16 tensor, each of which is the upper half of a float.
static Floats widened(const Tensor& tensor) {
  std::vector<uint16_t> halves(tensor.elements());
  tensor.read(halves.data(), tensor.bytes());
  Floats floats(halves.size());
  for (size_t at = 0; at < halves.size(); ++at) {
    uint32_t bits = uint32_t{halves[at]} << 16;
    memcpy(&floats[at], &bits, sizeof bits);
  }
  return floats;
}

// A trainer's rows of a 5 x 4 matrix that counts from 0.
struct Trainer {
  Tensor rows;
  Weights weights;
  PublishOptions options;

  explicit Trainer(size_t rank) {
    Layout layout = Layout::create();
    layout.add_fsdp2("w", {5, 4}, rank, 2);
    rows = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, layout.tensors().at(0).second);
    float* first = rows.mutable_data<float>();
    std::iota(first, first + rows.elements(), 12.0f * rank);
    weights = Weights::create("policy", {rows}, {"w"}, layout);
    options.rank = rank, options.world_size = 2;
    options.cast = RAY_ASCEND_BFLOAT16, options.deltas = true;
  }
};

static void publish_together(const Client& client, uint64_t version, Trainer& one, Trainer& other) {
  auto call = std::async(std::launch::async, [&] { one.weights.publish(client, version, one.options); });
  other.weights.publish(client, version, other.options);
  call.get();
}

static void shards_reach_a_transposed_slice_on_an_npu(const Client& client) {
  Layout layout = Layout::create();
  layout.add("right", {2, 6}, {{"w", {5, 4}, {0, 2}, {}, {0, 1}, {1, 0}}});
  Tensor right = Tensor::zeros(0, RAY_ASCEND_BFLOAT16, {2, 6});
  Weights worker = Weights::create("policy", {right, right}, {"right", "tied"}, layout);
  PullOptions brief;
  brief.wait_ms = 1;

  THROWS(INVALID_ARGUMENT, "one `team`", worker.pull(client));
  brief.has_version = true;

  Trainer first(0), second(1);
  PublishOptions hasty = first.options;
  hasty.wait_ms = 200;
  THROWS(TIMEOUT, "ranks [1] of 2", first.weights.publish(client, 0, hasty));
  THROWS(TIMEOUT, "published nothing", worker.pull(client, brief));
  EXPECT(!worker.version());
  publish_together(client, 0, first, second);
  EXPECT(worker.pull(client, brief) == 0 && worker.version() == 0u);
  EXPECT(widened(right) == Floats{0, 2, 6, 10, 14, 18, 0, 3, 7, 11, 15, 19});

  Layout dropping = Layout::create();
  dropping.add("column", {5}, {{"w", {5, 4}, {0, 1}, {5, 1}, {}, {0, -1}}});
  Tensor column = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_BFLOAT16, {5});
  Weights::create("policy", {column}, {"column"}, dropping).pull(client, brief);
  EXPECT(widened(column) == Floats{1, 5, 9, 13, 17});

  PublishOptions wrong = second.options;
  wrong.cast = 999;
  THROWS(INVALID_ARGUMENT, "999", second.weights.publish(client, 1, wrong));
  THROWS(INVALID_ARGUMENT, "rank 1 of 2 failed", first.weights.publish(client, 1, first.options));

  second.rows.mutable_data<float>()[7] = 99;
  publish_together(client, 1, first, second);
  brief.version = 1;
  EXPECT(worker.pull(client, brief) == 1 && widened(right).back() == 99);
  // As after an engine's sleep, which wipes its tensors.
  right.write(Floats(6).data(), right.bytes());
  EXPECT(worker.pull(client, brief) == 1);
  EXPECT(widened(right) == Floats{0, 2, 6, 10, 14, 18, 0, 3, 7, 11, 15, 99});
}

static void a_team_takes_the_newest(const Client& client) {
  auto pull = [&](size_t rank) {
    Layout layout = Layout::create();
    layout.add("row", {1, 4}, {{"w", {5, 4}, {int64_t(3 + rank), 0}, {1, 4}}});
    Tensor row = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_BFLOAT16, {1, 4});
    PullOptions options;
    options.team = "engine", options.rank = rank, options.world_size = 2;
    EXPECT(Weights::create("policy", {row}, {"row"}, layout).pull(client, options) == 1);
    return widened(row);
  };
  auto first = std::async(std::launch::async, pull, 0);
  EXPECT(pull(1) == Floats{16, 17, 18, 99} && first.get() == Floats{12, 13, 14, 15});
}

static void bad_input_is_refused(const Client& client) {
  Tensor whole = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {5, 4});
  Weights weights = Weights::create("policy", {whole}, {"w"});
  THROWS(INVALID_ARGUMENT, "comes as bfloat16", weights.pull(client));
  THROWS(INVALID_ARGUMENT, "`names` is NULL", Weights::create("policy", {whole}, {}));
  Layout layout = Layout::create();
  THROWS(INVALID_ARGUMENT, "\"w\"[3..6]", layout.add("v", {3}, {{"w", {5}, {3}, {3}}}));
  THROWS(INVALID_ARGUMENT, "negative", layout.add("v", {3}, {{"w", {5}, {-1}}}));
  THROWS(INVALID_ARGUMENT, "each axis", layout.add("v", {3}, {{"w", {5}, {0, 0}}}));
  EXPECT(layout.tensors().empty());
}

static void the_ready_layout_gives_the_shapes_to_allocate() {
  const char* config = R"({"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536,
      "num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 3,
      "vocab_size": 49152, "tie_word_embeddings": true})";
  auto tensors = Layout::vllm(config, 2, 3).tensors();
  EXPECT(tensors.size() == 8 && tensors[6].first == "model.layers.0.self_attn.qkv_proj.weight");
  EXPECT(tensors[6].second == Shape{320, 576});
  THROWS(INVALID_ARGUMENT, "9 attention heads", Layout::vllm(config, 0, 2));
}

static void a_tensor_may_stay_uncast_and_weights_can_be_withdrawn(const Client& client) {
  Tensor scale = Tensor::from_vector(RAY_ASCEND_CPU, Floats{0.1f});
  Weights weights = Weights::create("brief", {scale}, {"scale"});
  PublishOptions options;
  const char* uncast = "scale";
  options.cast = RAY_ASCEND_FLOAT16, options.attempt = 4;
  options.keep_float32 = &uncast, options.keep_float32_count = 1;
  weights.publish(client, 9, options);
  THROWS(INVALID_ARGUMENT, "attempt 4 already", weights.publish(client, 9, options));
  *scale.mutable_data<float>() = 0;
  EXPECT(weights.pull(client) == 9 && scale.to_vector<float>() == Floats{0.1f});
  client.withdraw("brief");
  PullOptions brief;
  brief.wait_ms = 1;
  THROWS(TIMEOUT, "published nothing", weights.pull(client, brief));
}

static void a_send_takes_the_best_route_that_is_allowed(const Client& client) {
  Tensor sent = Tensor::from_vector(RAY_ASCEND_CPU, Floats{1, 2, 3});
  Tensor got = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_BFLOAT16, {3});
  Weights trainer = Weights::create("sent", {sent}, {"w"});
  Weights worker = Weights::create("sent", {got}, {"w"});
  auto receive = [&] { return std::async(std::launch::async, [&] { return worker.receive(client); }); };
  SendOptions options;
  auto received = receive();
  THROWS(INVALID_ARGUMENT, "worker 0 refused", trainer.send(client, 1, options));
  THROWS(INVALID_ARGUMENT, "Ask for a cast", received.get());

  options.cast = RAY_ASCEND_BFLOAT16, received = receive();
  trainer.send(client, 2, options);
  EXPECT(received.get() == 2 && worker.version() == 2u && widened(got) == Floats{1, 2, 3});
  EXPECT(trainer.describe().bytes_by_ring > 0 && worker.describe().bytes_by_store == 0);

  *sent.mutable_data<float>() = 9;
  options.avoid = RAY_ASCEND_ROUTE_RING, received = receive();
  trainer.send(client, 3, options);
  EXPECT(received.get() == 3 && widened(got) == Floats{9, 2, 3});
  EXPECT(worker.describe().bytes_by_store == worker.describe().bytes_by_ring);
}

static void a_worker_allocates_prefetches_and_lags(const Client& client) {
  Tensor kept = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {2});
  Tensor extra = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {1, 3});
  Weights trainer = Weights::create("lagged", {kept, extra}, {"_orig_mod.w", "extra"});
  PublishOptions keeping;
  keeping.world_size = 1, keeping.keep = 3;
  EXPECT(!client.newest("lagged"));
  for (uint64_t version = 1; version <= 4; ++version) {
    *kept.mutable_data<float>() = version;
    trainer.publish(client, version, keeping);
  }
  EXPECT(client.newest("lagged") == 4u);

  PullOptions second;
  second.has_version = true, second.version = 2, second.cast = RAY_ASCEND_BFLOAT16;
  auto allocated = client.allocate("lagged", second);
  EXPECT(allocated.size() == 2 && allocated.at(0).second.elements() == 3);
  Tensor& got = allocated.at(1).second;
  Weights worker = Weights::create("lagged", {got}, {"w"});
  Prefetch ahead = worker.prefetch(client, second);
  EXPECT(ahead.wait() == 2 && ahead.is_over() && widened(got) == Floats{0, 0});
  EXPECT(worker.pull(client, second) == 2 && widened(got) == Floats{2, 0});
  EXPECT(worker.not_taken(client) == Client::Names{"extra"});
  second.strict = true;
  THROWS(INVALID_ARGUMENT, "extra", worker.pull(client, second));
}

int main() {
  Client client = Client::connect();
  a_worker_allocates_prefetches_and_lags(Client::find());
  shards_reach_a_transposed_slice_on_an_npu(client);
  a_team_takes_the_newest(client);
  bad_input_is_refused(client);
  the_ready_layout_gives_the_shapes_to_allocate();
  a_tensor_may_stay_uncast_and_weights_can_be_withdrawn(client);
  a_send_takes_the_best_route_that_is_allowed(client);
  puts("passed");
}
