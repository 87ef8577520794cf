#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    yr_transport::internals::check_upstream(bytes);
});
