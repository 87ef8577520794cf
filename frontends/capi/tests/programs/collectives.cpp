// Every operation between two ranks, through the C++ header.

#include <thread>

#include "expect.h"

using namespace ray_ascend;
using Ints = std::vector<int32_t>;

static int rank;

// Rank 0's value or rank 1's.
static Ints by_rank(Ints first, Ints second) { return rank == 0 ? first : second; }
static Tensor on_npu(Ints values) { return Tensor::from_vector(rank, values); }
static Tensor zeros(int64_t length) { return Tensor::zeros(rank, RAY_ASCEND_INT32, {length}); }
static Tensor own() { return on_npu(by_rank({1, 20}, {3, 4})); }
static Ints values(const Tensor& tensor) { return tensor.to_vector<int32_t>(); }

static void reductions(const Group& group, void* stream) {
  Tensor input = own(), one = zeros(1), two = zeros(2), none;
  for (auto [op, expected] : {std::pair{RAY_ASCEND_SUM, Ints{4, 24}}, {RAY_ASCEND_PRODUCT, {3, 80}},
                              {RAY_ASCEND_MAX, {3, 20}}, {RAY_ASCEND_MIN, {1, 4}}}) {
    group.all_reduce(input, two, op, stream);
    EXPECT(values(two) == expected);
  }
  group.reduce(input, rank == 1 ? two : none, RAY_ASCEND_SUM, 1, stream);
  EXPECT(values(two) == by_rank({1, 4}, {4, 24}));
  group.reduce_scatter(input, one, RAY_ASCEND_SUM, stream);
  EXPECT(values(one) == by_rank({4}, {24}));
  Tensor first = on_npu({rank + 1}), second = on_npu({rank + 5});
  group.reduce_scatter_list({first, second}, one, RAY_ASCEND_SUM, stream);
  EXPECT(values(one) == by_rank({3}, {11}));
  group.reduce_scatter_v(on_npu({1, 2, 3 + rank}), rank == 0 ? one : two, {1, 2}, RAY_ASCEND_SUM,
                         stream);
  EXPECT(values(rank == 0 ? one : two) == by_rank({2}, {4, 7}));
  group.all_reduce_many({first, second}, RAY_ASCEND_MAX, stream);
  EXPECT(values(first) == Ints{2} && values(second) == Ints{6});
  group.barrier(stream);
}

static void in_place(const Group& group, void* stream) {
  Tensor tensor = own();
  group.reduce(tensor, tensor, RAY_ASCEND_SUM, 0, stream);
  EXPECT(values(tensor) == by_rank({4, 24}, {3, 4}));
  group.reduce_scatter(tensor, tensor, RAY_ASCEND_SUM, stream);
  EXPECT(values(tensor)[rank] == (rank == 0 ? 7 : 28));
  group.all_gather(tensor, tensor, stream);
  EXPECT(values(tensor) == Ints{7, 28});
}

static void movements(const Group& group, void* stream) {
  Tensor tensor = own(), one = zeros(1), two = zeros(2), three = zeros(3), four = zeros(4), none;
  group.broadcast(tensor, 1, stream);
  EXPECT(values(tensor) == Ints{3, 4});
  group.all_gather(own(), four, stream);
  EXPECT(values(four) == Ints{1, 20, 3, 4});
  group.all_gather_list(own(), {tensor, two}, stream);
  EXPECT(values(tensor) == Ints{1, 20} && values(two) == Ints{3, 4});
  group.all_gather_v(on_npu(by_rank({5}, {6, 7})), three, {1, 2}, stream);
  EXPECT(values(three) == Ints{5, 6, 7});
  group.gather(on_npu({8 + rank}), rank == 0 ? two : none, 0, stream);
  EXPECT(values(two) == by_rank({8, 9}, {3, 4}));
  group.scatter(rank == 0 ? two : none, one, 0, stream);
  EXPECT(values(one) == Ints{8 + rank});
  group.broadcast_many({one, two}, 1, stream);
  EXPECT(values(one) == Ints{9} && values(two) == Ints{3, 4});
  group.all_to_all(own(), two, stream);
  EXPECT(values(two) == by_rank({1, 3}, {20, 4}));
  Tensor& output = rank == 0 ? two : four;
  size_t each = rank + 1;
  group.all_to_all_v(on_npu(by_rank({1, 2, 3}, {4, 5, 6})), output, {1, 2}, {each, each}, stream);
  EXPECT(values(output) == by_rank({1, 4}, {2, 3, 5, 6}));
}

static void transfers(const Group& group, void* stream) {
  Tensor tensor = own(), received = zeros(2);
  size_t peer = 1 - rank;
  group.exchange({{tensor.raw(), peer}}, {{received.raw(), peer}}, stream);
  EXPECT(values(received) == by_rank({3, 4}, {1, 20}));
  rank == 0 ? group.send(tensor, peer, stream) : group.recv(tensor, peer, stream);
  EXPECT(values(tensor) == Ints{1, 20});
}

// The simulator defers both copies, and records misuse unless events order them around the sum.
static void own_memory_on_own_stream(const Group& group, void* stream) {
  const size_t bytes = 4;
  const int to_device = 1, to_host = 2;
  int32_t *device, *pinned;
  acl("aclrtMalloc", &device, bytes, 0);
  acl("aclrtMallocHost", &pinned, 2 * bytes);
  pinned[0] = rank + 10;
  acl("aclrtMemcpyAsync", device, bytes, pinned, bytes, to_device, stream);
  {
    Tensor tensor = Tensor::wrap(rank, RAY_ASCEND_INT32, {1}, device);
    group.all_reduce(tensor, tensor, RAY_ASCEND_SUM, stream);
  }
  acl("aclrtMemcpyAsync", pinned + 1, bytes, device, bytes, to_host, stream);
  acl("aclrtSynchronizeStream", stream);
  EXPECT(pinned[1] == 21);
  group.synchronize();
  acl("aclrtFree", device);
  acl("aclrtFreeHost", pinned);
}

static void a_mismatch_is_found() {
  GroupOptions options;
  options.deterministic = true;
  options.name = "checked";
  options.buffer_size_mb = 16;
  Group group = Group::join(rank, options);
  Tensor tensor = zeros(rank + 1);
  THROWS(MISMATCH, "checked", group.all_reduce(tensor, tensor, RAY_ASCEND_SUM));
  THROWS(POISONED, "checked", group.barrier());
}

// Rank 1 never joins in the sum, so it can end only by the poison.
static void another_thread_ends_a_wait(const Group& group, const Group& spare) {
  if (rank == 0) {
    Tensor tensor = own();
    std::thread watcher([&] { group.poison("rank 1 is away"); });
    THROWS(POISONED, "rank 1 is away", group.all_reduce(tensor, tensor, RAY_ASCEND_SUM));
    watcher.join();
    THROWS(POISONED, "rank 1 is away", group.synchronize());
  }
  spare.barrier();
}

// Rank 1 is there for the first sum alone.
static void a_missed_deadline_on_own_stream(const Group& spare, void* stream) {
  GroupOptions options;
  options.timeout_ms = 5000;
  Group group = Group::join(rank, options);
  Tensor tensor = own();
  group.all_reduce(tensor, tensor, RAY_ASCEND_SUM);
  if (rank == 0) {
    group.all_reduce(tensor, tensor, RAY_ASCEND_SUM, stream);
    THROWS(TIMEOUT, "within 5s", group.synchronize());
    THROWS(POISONED, "no longer usable", group.all_reduce(tensor, tensor, RAY_ASCEND_SUM, stream));
    acl("aclrtStreamAbort", stream);
  }
  spare.barrier();
}

int main(int, char** argv) {
  rank = atoi(argv[1]);
  Group group = Group::join(rank);
  EXPECT(group.rank() == size_t(rank) && group.world_size() == 2);
  void* own_stream;
  acl("aclrtSetDevice", rank);
  acl("aclrtCreateStream", &own_stream);
  for (void* stream : {(void*)nullptr, own_stream}) {
    reductions(group, stream);
    in_place(group, stream);
    movements(group, stream);
    transfers(group, stream);
  }
  own_memory_on_own_stream(group, own_stream);
  a_missed_deadline_on_own_stream(group, own_stream);
  acl("aclrtDestroyStream", own_stream);
  a_mismatch_is_found();
  another_thread_ends_a_wait(group, Group::join(rank));

  if (rank == 0) {
    GroupOptions hasty;
    hasty.timeout_ms = 100;
    THROWS(RENDEZVOUS, "missing ranks [1]", Group::join(0, hasty));
  }
  puts("passed");
}
