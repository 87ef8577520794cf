// The transport, through the C++ header. It prints the handle of an object that it leaves behind.

#include <numeric>

#include "expect.h"

using namespace ray_ascend;
using Ints = std::vector<int32_t>;

static Ints counts() {
  Ints counts(100000);
  std::iota(counts.begin(), counts.end(), 0);
  return counts;
}

static void views_outlive_the_object_and_the_client() {
  Client client = Client::connect();
  Tensor large = Tensor::from_vector(RAY_ASCEND_CPU, counts());
  Tensor scalar = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_BFLOAT16, {});
  Owner owner = client.put({large, scalar, large}, {"z", "a", "tied"});
  auto got = client.get(owner.handle());
  owner.release();
  THROWS(INVALID_ARGUMENT, "already", owner.release());
  THROWS(EXPIRED, "", client.get(owner.handle()));
  client = {};
  EXPECT(got.size() == 3 && got[0].first == "z" && got[1].first == "a");
  EXPECT(got[1].second.dtype() == RAY_ASCEND_BFLOAT16 && got[1].second.shape().empty());
  EXPECT(got[2].second.to_vector<int32_t>() == counts());
  THROWS(INVALID_ARGUMENT, "read-only", got[0].second.mutable_data());
}

static void npu_tensors_go_both_ways(const Client& client) {
  PutOptions options;
  options.through_host = true;
  Tensor first = Tensor::from_vector(0, counts()), second = Tensor::from_vector(0, Ints{5});
  Owner owner = client.put({first, second}, {}, options);
  auto got = client.get(owner.handle(), 1);
  EXPECT(got[0].second.device() == 1 && got[0].second.to_vector<int32_t>() == counts());
  Tensor& copy = got[1].second;
  copy.write(Ints{6}.data(), 4);
  client.get_into(owner.handle(), {copy}, {"1"});
  EXPECT(copy.to_vector<int32_t>() == Ints{5});
  THROWS(INVALID_ARGUMENT, "has 2 tensors", client.get_into(owner.handle(), {copy}));
}

static void options_choose_the_layout(const Client& client) {
  Tensor tiny = Tensor::from_vector(RAY_ASCEND_CPU, Ints{1, 2});
  PutOptions stored, upstream;
  stored.never_inline = upstream.upstream_format = true;
  for (auto [options, word] : {std::pair{PutOptions(), "\"inline\""}, {stored, "\"id\""},
                               {upstream, "\"keys\""}}) {
    Owner owner = client.put({tiny}, {}, options);
    EXPECT(strstr(owner.handle().c_str(), word));
    Tensor target = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_INT32, {2});
    client.get_into(owner.handle(), {target});
    EXPECT(target.to_vector<int32_t>() == Ints{1, 2});
  }
  Owner owner = client.put({tiny}, {}, stored);
  client.remove(owner.handle());
  THROWS(EXPIRED, "", client.get(owner.handle()));
}

static void rows_and_many_objects_arrive(const Client& client) {
  Tensor values = Tensor::from_vector(RAY_ASCEND_CPU, counts());
  Tensor offsets = Tensor::from_vector(RAY_ASCEND_CPU, std::vector<int64_t>{0, 2, 99999, 100000});
  Owner batch = client.put({values, offsets}, {"x:values", "x:offsets"}), other = client.put({values});
  auto rows = client.get_rows(batch.handle(), {2, 0});
  EXPECT(rows[0].second.to_vector<int32_t>() == Ints{99999, 0, 1});
  EXPECT(rows[1].second.to_vector<int64_t>() == std::vector<int64_t>{0, 1, 3});
  THROWS(INVALID_ARGUMENT, "no row 3", client.get_rows(batch.handle(), {3}));
  auto both = client.get_many({other.handle(), batch.handle()});
  EXPECT(both[0][0].second.to_vector<int32_t>() == counts() && both[1][1].first == "x:offsets");
  EXPECT(client.get_many({}).empty());
}

static void bad_arguments_are_refused(const Client& client) {
  Tensor tiny = Tensor::from_vector(RAY_ASCEND_CPU, Ints{1}), none;
  THROWS(MALFORMED, "names no object", client.get("{\"version\""));
  THROWS(INVALID_ARGUMENT, "is NULL", client.put({none}));
  THROWS(INVALID_ARGUMENT, "one name for each", client.put({tiny, tiny}, {"only"}));
  THROWS(INVALID_ARGUMENT, "same", client.put({tiny, tiny}, {"same", "same"}));
  THROWS(INVALID_ARGUMENT, "is NULL", check(ray_ascend_delete(client.raw(), nullptr)));

  Tensor alias = Tensor::from_dlpack(tiny.to_dlpack());
  THROWS(INVALID_ARGUMENT, "overlap", client.get_into(client.put({tiny, tiny}).handle(), {tiny, alias}));

  ray_ascend_tensors* list;
  const char* name;
  check(ray_ascend_get(client.raw(), client.put({tiny}).handle().c_str(), RAY_ASCEND_CPU, &list));
  THROWS(INVALID_ARGUMENT, "has 1", check(ray_ascend_tensors_name(list, 1, &name)));
  ray_ascend_tensors_free(list);
}

int main() {
  views_outlive_the_object_and_the_client();
  std::string address = std::string("127.0.0.1:") + getenv("YR_DS_WORKER_PORT");
  unsetenv("YR_DS_WORKER_PORT");
  THROWS(UNSUPPORTED, "YR_DS_WORKER_PORT", Client::connect());
  ClientOptions options;
  options.address = address.c_str();
  options.timeout_ms = 60000;
  Client client = Client::connect(options);
  npu_tensors_go_both_ways(client);
  options_choose_the_layout(client);
  rows_and_many_objects_arrive(client);
  bad_arguments_are_refused(client);

  Tensor left = Tensor::from_vector(RAY_ASCEND_CPU, counts());
  Owner owner = client.put({left}, {"counts"});
  owner.detach(UINT64_MAX);
  puts(owner.handle().c_str());
}
