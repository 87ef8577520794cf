// Preloaded into Ray's C++ worker, this replaces that process with the user's program.
//
// RAY_ASCEND_LAUNCH is in hex, since Ray expands `$` in variables. It holds NUL-terminated texts:
// the program's path, then `!NAME=value` to set a variable or `?NAME=value` to give it a default.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__attribute__((constructor)) static void launch(int, char **argv, char **) {
  // The shell that starts the worker loads this too.
  const char *name = argv[0] ? strrchr(argv[0], '/') : nullptr;
  const char *hex = getenv("RAY_ASCEND_LAUNCH");
  if (!name || strcmp(name, "/default_worker") != 0 || !hex) return;

  size_t length = strlen(hex) / 2;
  char *program = static_cast<char *>(calloc(length + 1, 1));
  if (!program) return;
  for (size_t i = 0; i < length; i++) {
    char pair[] = {hex[2 * i], hex[2 * i + 1], 0};
    program[i] = strtol(pair, nullptr, 16);
  }

  unsetenv("LD_PRELOAD");
  unsetenv("RAY_ASCEND_LAUNCH");
  for (char *item = program + strlen(program) + 1; item < program + length;) {
    char *value = strchr(item, '=');
    if (!value) break;
    *value++ = 0;
    setenv(item + 1, value, *item == '!');
    item = value + strlen(value) + 1;
  }
  execv(program, argv);
  // Ray's own worker carries on, and fails the call since it lacks the function.
  perror(program);
}
