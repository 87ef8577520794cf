// Assertions for the C and C++ tests.

#include <ray_ascend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(...)                                                                       \
  do {                                                                                    \
    if (!(__VA_ARGS__)) {                                                                 \
      fprintf(stderr, "%s:%d: not so: %s\nlast error: %s\n", __FILE__, __LINE__, #__VA_ARGS__, \
              ray_ascend_last_error());                                                   \
      abort();                                                                            \
    }                                                                                     \
  } while (0)

#ifdef __cplusplus
#include <dlfcn.h>

#include <ray_ascend.hpp>

#define THROWS(error, words, ...) \
  EXPECT(throws(RAY_ASCEND_ERROR_##error, words, [&] { (void)(__VA_ARGS__); }))

template <class Body>
bool throws(ray_ascend_status status, const char* words, Body body) {
  try {
    body();
  } catch (const ray_ascend::Error& error) {
    return error.status() == status && strstr(error.what(), words);
  }
  return false;
}

// Calls ACL as the library's users do, for memory and streams of their own.
template <class... Arguments>
void acl(const char* name, Arguments... arguments) {
  static void* library = dlopen("libascendcl.so", RTLD_NOW);
  EXPECT(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0);
}
#endif
