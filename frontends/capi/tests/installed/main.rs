//! The C and C++ API as its users meet it: installed under a prefix.

mod examples;
mod header;
mod packaging;
mod prefix;
mod programs;
mod ray;
