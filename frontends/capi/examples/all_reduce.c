// Sums a vector over all ranks. Start one process for each NPU, with MASTER_ADDR, MASTER_PORT, RANK
// and WORLD_SIZE set, and its device as the argument.

#include <ray_ascend.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ray_ascend_status status) {
  if (status != RAY_ASCEND_OK) {
    fprintf(stderr, "error: %s\n", ray_ascend_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  ray_ascend_device device = argc > 1 ? atoi(argv[1]) : 0;
  ray_ascend_group_options options = {.size = sizeof options, .timeout_ms = 120000};
  ray_ascend_group *group;
  check(ray_ascend_group_join(device, &options, &group));
  size_t rank;
  check(ray_ascend_group_rank(group, &rank));

  float values[] = {1, (float)rank, 10 * (float)(rank + 1)};
  ray_ascend_tensor *tensor;
  check(ray_ascend_tensor_zeros(device, RAY_ASCEND_FLOAT32, (int64_t[]){3}, 1, &tensor));
  check(ray_ascend_tensor_write(tensor, values, sizeof values));
  check(ray_ascend_all_reduce(group, tensor, tensor, RAY_ASCEND_SUM, NULL));
  check(ray_ascend_tensor_read(tensor, values, sizeof values));
  printf("rank %zu: %g %g %g\n", rank, values[0], values[1], values[2]);

  ray_ascend_tensor_free(tensor);
  ray_ascend_group_free(group);
  return 0;
}
