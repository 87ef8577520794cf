// Pins the numbers and layouts of the ABI, and gives every function bad arguments.

#include "expect.h"

#define OK(call) EXPECT((call) == RAY_ASCEND_OK)
#define FAILS(error, words, call) \
  EXPECT((call) == RAY_ASCEND_ERROR_##error && strstr(ray_ascend_last_error(), words))
#define REFUSED(words, call) FAILS(INVALID_ARGUMENT, words, ray_ascend_##call)
#define AT(type, field, offset) EXPECT(offsetof(ray_ascend_##type, field) == offset)

static void counts_from_one(const int *numbers, size_t bytes) {
  for (size_t at = 0; at < bytes / sizeof *numbers; ++at) EXPECT(numbers[at] == (int)at + 1);
}

static void numbers_never_change(void) {
  const int errors[] = {
      RAY_ASCEND_ERROR_INVALID_ARGUMENT, RAY_ASCEND_ERROR_UNSUPPORTED,
      RAY_ASCEND_ERROR_OUT_OF_MEMORY, RAY_ASCEND_ERROR_TIMEOUT, RAY_ASCEND_ERROR_RUNTIME,
      RAY_ASCEND_ERROR_INTERNAL, RAY_ASCEND_ERROR_RENDEZVOUS, RAY_ASCEND_ERROR_MISMATCH,
      RAY_ASCEND_ERROR_POISONED, RAY_ASCEND_ERROR_WORKER_UNAVAILABLE,
      RAY_ASCEND_ERROR_NOT_AUTHORIZED, RAY_ASCEND_ERROR_STORE_FULL, RAY_ASCEND_ERROR_EXPIRED,
      RAY_ASCEND_ERROR_MALFORMED};
  const int dtypes[] = {
      RAY_ASCEND_BOOL, RAY_ASCEND_INT8, RAY_ASCEND_INT16, RAY_ASCEND_INT32, RAY_ASCEND_INT64,
      RAY_ASCEND_UINT8, RAY_ASCEND_UINT16, RAY_ASCEND_UINT32, RAY_ASCEND_UINT64, RAY_ASCEND_FLOAT16,
      RAY_ASCEND_BFLOAT16, RAY_ASCEND_FLOAT32, RAY_ASCEND_FLOAT64, RAY_ASCEND_COMPLEX32,
      RAY_ASCEND_COMPLEX64, RAY_ASCEND_COMPLEX128, RAY_ASCEND_FLOAT8_E4M3FN,
      RAY_ASCEND_FLOAT8_E4M3FNUZ, RAY_ASCEND_FLOAT8_E5M2, RAY_ASCEND_FLOAT8_E5M2FNUZ,
      RAY_ASCEND_FLOAT8_E8M0FNU, RAY_ASCEND_FLOAT4_E2M1FN_X2};
  const int ops[] = {RAY_ASCEND_SUM, RAY_ASCEND_PRODUCT, RAY_ASCEND_MAX, RAY_ASCEND_MIN};
  counts_from_one(errors, sizeof errors);
  counts_from_one(dtypes, sizeof dtypes);
  counts_from_one(ops, sizeof ops);
  EXPECT(RAY_ASCEND_OK == 0 && RAY_ASCEND_CPU == -1);
  EXPECT(ray_ascend_abi_version() == RAY_ASCEND_ABI_VERSION);
}

static void fields_never_move(void) {
  AT(device_info, physical_id, 8); AT(device_info, total_bytes, 16);
  AT(device_info, free_bytes, 24); AT(device_info, cached_bytes, 32);
  AT(device_info, chip_name, 40);
  AT(tensor_info, dtype, 8); AT(tensor_info, device, 12); AT(tensor_info, shape, 16);
  AT(tensor_info, ndim, 24); AT(tensor_info, elements, 32); AT(tensor_info, bytes, 40);
  AT(group_options, host, 8); AT(group_options, port, 16); AT(group_options, rank, 24);
  AT(group_options, world_size, 32); AT(group_options, name, 40); AT(group_options, timeout_ms, 48);
  AT(group_options, buffer_size_mb, 56); AT(group_options, deterministic, 64);
  AT(group_options, check, 72);
  AT(client_options, address, 8); AT(client_options, token, 16); AT(client_options, timeout_ms, 24);
  AT(client_options, lease_ms, 32);
  AT(put_options, upstream_format, 8); AT(put_options, through_host, 16);
  AT(put_options, never_inline, 24);
  AT(piece, shape, 8); AT(piece, ndim, 16); AT(piece, offset, 24); AT(piece, extent, 32);
  AT(piece, at, 40); AT(piece, axes, 48);
  EXPECT(sizeof(ray_ascend_piece) == 56);
  AT(layout_info, name, 8); AT(layout_info, shape, 16); AT(layout_info, ndim, 24);
  AT(publish_options, rank, 8); AT(publish_options, world_size, 16); AT(publish_options, cast, 24);
  AT(publish_options, deltas, 32); AT(publish_options, attempt, 40);
  AT(publish_options, keep_float32, 48); AT(publish_options, keep_float32_count, 56);
  AT(pull_options, has_version, 8); AT(pull_options, version, 16); AT(pull_options, wait_ms, 24);
  AT(pull_options, cast, 32); AT(pull_options, forget, 40);
  AT(weights_info, has_version, 8); AT(weights_info, version, 16); AT(weights_info, bytes_read, 24);
  AT(transfer, peer, 8);
  EXPECT(sizeof(ray_ascend_transfer) == 16);
}

static void null_handles_are_refused(void) {
  void *data;
  const void *view;
  const char *text;
  size_t number;
  ray_ascend_tensor *tensor;
  ray_ascend_owner *owner;
  ray_ascend_tensors *tensors;
  struct DLManagedTensor *legacy;
  struct DLManagedTensorVersioned *managed;
  ray_ascend_tensor_info info = {.size = sizeof info};
  const char *null = "is NULL";

  REFUSED(null, layout_new(NULL));
  REFUSED(null, layout_vllm("{}", 0, 1, NULL));
  REFUSED(null, layout_add(NULL, "w", NULL, 0, NULL, 0));
  REFUSED(null, layout_add_fsdp2(NULL, "w", NULL, 0, 0, 1));
  REFUSED(null, layout_count(NULL, &number));
  REFUSED(null, layout_describe(NULL, 0, NULL));
  REFUSED(null, weights_new("w", NULL, NULL, NULL, 0, NULL));
  REFUSED(null, weights_publish(NULL, NULL, 0, NULL));
  REFUSED(null, weights_pull(NULL, NULL, NULL, NULL));
  REFUSED(null, weights_describe(NULL, NULL));
  REFUSED(null, weights_withdraw(NULL, "w"));
  REFUSED(null, device_count(NULL));
  REFUSED(null, device_find(0, NULL));
  REFUSED(null, device_describe(0, NULL));
  REFUSED(null, tensor_zeros(0, RAY_ASCEND_BOOL, NULL, 0, NULL));
  REFUSED(null, tensor_zeros(0, RAY_ASCEND_BOOL, NULL, 1, &tensor));
  REFUSED(null, tensor_wrap(0, RAY_ASCEND_BOOL, NULL, 1, &number, NULL, NULL, &tensor));
  REFUSED(null, tensor_describe(NULL, &info));
  REFUSED(null, tensor_data(NULL, &view));
  REFUSED(null, tensor_mutable_data(NULL, &data));
  REFUSED(null, tensor_read(NULL, NULL, 0));
  REFUSED(null, tensor_write(NULL, NULL, 0));
  REFUSED(null, tensor_copy(NULL, NULL));
  REFUSED(null, tensor_to_dlpack(NULL, &managed));
  REFUSED(null, tensor_to_legacy_dlpack(NULL, &legacy));
  REFUSED(null, tensor_from_dlpack(NULL, &tensor));
  REFUSED(null, tensor_from_legacy_dlpack(NULL, &tensor));
  REFUSED(null, group_join(0, NULL, NULL));
  REFUSED(null, group_rank(NULL, &number));
  REFUSED(null, group_world_size(NULL, &number));
  REFUSED(null, group_synchronize(NULL));
  REFUSED(null, group_poison(NULL, "reason"));
  REFUSED(null, barrier(NULL, NULL));
  REFUSED(null, client_connect(NULL, NULL));
  REFUSED(null, put(NULL, NULL, NULL, 0, NULL, &owner));
  REFUSED(null, get(NULL, "{}", RAY_ASCEND_CPU, &tensors));
  REFUSED(null, get_into(NULL, "{}", NULL, NULL, 0));
  REFUSED(null, delete(NULL, "{}"));
  REFUSED(null, owner_handle(NULL, &text));
  REFUSED(null, owner_release(NULL));
  REFUSED(null, owner_detach(NULL, 1));
  REFUSED(null, tensors_count(NULL, &number));
  REFUSED(null, tensors_name(NULL, 0, &text));
  REFUSED(null, tensors_at(NULL, 0, &tensor));
  ray_ascend_tensor_free(NULL);
  ray_ascend_group_free(NULL);
  ray_ascend_client_free(NULL);
  ray_ascend_owner_free(NULL);
  ray_ascend_tensors_free(NULL);
}

static void bad_values_are_refused(void) {
  int64_t shape[] = {2, -1}, huge[] = {INT64_MAX, 4}, terabyte[] = {INT64_C(1) << 40};
  ray_ascend_tensor *tensor = (ray_ascend_tensor *)shape;
  REFUSED("no dtype", tensor_zeros(0, 0, shape, 1, &tensor));
  EXPECT(tensor == NULL);
  REFUSED("no dtype", tensor_zeros(0, 999, shape, 1, &tensor));
  REFUSED("negative", tensor_zeros(0, RAY_ASCEND_INT8, shape, 2, &tensor));
  REFUSED("entries", tensor_zeros(0, RAY_ASCEND_INT8, shape, (size_t)-1, &tensor));
  REFUSED("larger", tensor_zeros(0, RAY_ASCEND_INT8, huge, 2, &tensor));
  REFUSED("cannot lie", tensor_wrap(0, RAY_ASCEND_INT8, shape, 1, NULL, NULL, NULL, &tensor));
  REFUSED("no NPU", device_trim(RAY_ASCEND_CPU));
  FAILS(UNSUPPORTED, "no NPU", ray_ascend_tensor_zeros(99, RAY_ASCEND_INT8, shape, 1, &tensor));
  FAILS(OUT_OF_MEMORY, "bytes", ray_ascend_tensor_zeros(0, RAY_ASCEND_INT8, terabyte, 1, &tensor));

  ray_ascend_group *group;
  ray_ascend_group_options options = {.size = sizeof options, .world_size = 1};
  REFUSED("need a `host`", group_join(0, &options, &group));
  options.host = "\xff";
  REFUSED("UTF-8", group_join(0, &options, &group));
  options.host = "127.0.0.1";
  options.port = 65536;
  REFUSED("no port", group_join(0, &options, &group));
}

// A group of one uses no port.
static void operations_refuse_and_leave_the_group_usable(void) {
  ray_ascend_group *group;
  ray_ascend_group_options options = {
      .size = sizeof options, .host = "127.0.0.1", .port = 1, .world_size = 1};
  OK(ray_ascend_group_join(0, &options, &group));
  ray_ascend_tensor *tensor;
  OK(ray_ascend_tensor_zeros(0, RAY_ASCEND_INT32, NULL, 0, &tensor));
  ray_ascend_tensor *twice[] = {tensor, tensor}, *none[] = {NULL};
  ray_ascend_transfer nothing = {NULL, 0};
  const size_t one = 1;
  const char *null = "is NULL";

  REFUSED(null, all_reduce(group, NULL, NULL, RAY_ASCEND_SUM, NULL));
  REFUSED(null, all_reduce_many(group, none, 1, RAY_ASCEND_SUM, NULL));
  REFUSED(null, reduce(group, tensor, NULL, RAY_ASCEND_SUM, 0, NULL));
  REFUSED(null, reduce_scatter(group, tensor, NULL, RAY_ASCEND_SUM, NULL));
  REFUSED(null, reduce_scatter_list(group, NULL, 1, tensor, RAY_ASCEND_SUM, NULL));
  REFUSED(null, reduce_scatter_v(group, tensor, tensor, NULL, 1, RAY_ASCEND_SUM, NULL));
  REFUSED(null, broadcast(group, NULL, 0, NULL));
  REFUSED(null, broadcast_many(group, NULL, 1, 0, NULL));
  REFUSED(null, all_gather(group, NULL, tensor, NULL));
  REFUSED(null, all_gather_list(group, tensor, none, 1, NULL));
  REFUSED(null, all_gather_v(group, tensor, NULL, &one, 1, NULL));
  REFUSED(null, gather(group, tensor, NULL, 0, NULL));
  REFUSED(null, scatter(group, NULL, tensor, 0, NULL));
  REFUSED(null, all_to_all(group, NULL, tensor, NULL));
  REFUSED(null, all_to_all_v(group, tensor, tensor, &one, NULL, 1, NULL));
  REFUSED(null, send(group, NULL, 0, NULL));
  REFUSED(null, recv(group, NULL, 0, NULL));
  REFUSED(null, exchange(group, &nothing, 1, NULL, 0, NULL));
  REFUSED(null, group_poison(group, NULL));
  REFUSED(null, tensor_read(tensor, NULL, 4));
  REFUSED("no reduction", all_reduce(group, tensor, tensor, 0, NULL));
  REFUSED("root", broadcast(group, tensor, (size_t)-1, NULL));
  REFUSED("another argument", all_to_all(group, tensor, tensor, NULL));
  REFUSED("another argument", all_reduce_many(group, twice, 2, RAY_ASCEND_SUM, NULL));
  OK(ray_ascend_all_reduce(group, tensor, tensor, RAY_ASCEND_SUM, NULL));
  ray_ascend_group_free(group);
  ray_ascend_tensor_free(tensor);
}

static void structs_of_a_later_header_work(void) {
  struct {
    ray_ascend_group_options known;
    uint64_t later;
  } options = {{.size = sizeof options, .host = "127.0.0.1", .port = 1, .world_size = 1}, 1};
  ray_ascend_group *group;
  FAILS(UNSUPPORTED, "too old", ray_ascend_group_join(0, &options.known, &group));
  options.later = 0;
  OK(ray_ascend_group_join(0, &options.known, &group));
  ray_ascend_group_free(group);
  options.known.size = 0;
  REFUSED("sizeof", group_join(0, &options.known, &group));

  struct {
    ray_ascend_device_info known;
    uint64_t later;
  } info = {{.size = sizeof info}, 1};
  OK(ray_ascend_device_describe(1, &info.known));
  EXPECT(info.known.size == sizeof info && info.known.physical_id == 1 && info.later == 0);
  info.known.size = SIZE_MAX;
  REFUSED("sizeof", device_describe(1, &info.known));
}

int main(void) {
  EXPECT(strcmp(ray_ascend_last_error(), "") == 0);
  numbers_never_change();
  fields_never_move();
  null_handles_are_refused();
  bad_values_are_refused();
  operations_refuse_and_leave_the_group_usable();
  structs_of_a_later_header_work();
  puts("passed");
  return 0;
}
