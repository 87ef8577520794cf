#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    yr_transport::fuzzing::check_upstream(bytes);
});
