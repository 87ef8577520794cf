#![no_main]

use yr_transport::Handle;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parsed = [serde_json::from_slice::<Handle>(bytes).ok(), rmp_serde::from_slice(bytes).ok()];
    for handle in parsed.into_iter().flatten() {
        let json: Handle = serde_json::from_slice(&serde_json::to_vec(&handle).unwrap()).unwrap();
        let msgpack: Handle = rmp_serde::from_slice(&rmp_serde::to_vec(&json).unwrap()).unwrap();
        assert_eq!(msgpack, handle);
    }
});
