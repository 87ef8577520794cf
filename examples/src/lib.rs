//! The programs are in `examples/`. This library only compiles the code in the manual.
