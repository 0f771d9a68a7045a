//! Maps from strings to strings: options and metadata.

use std::collections::BTreeMap;
use std::ptr;

use ort_sys::{OrtKeyValuePairs, OrtSessionOptions};

use super::{api, c_string, get, slice, string};
use crate::error::Result;

pub(crate) struct OwnedPairs(*mut OrtKeyValuePairs);

impl OwnedPairs {
    pub(crate) fn new(entries: &[(&str, &str)]) -> Self {
        let mut pairs = ptr::null_mut();
        // SAFETY: the first call makes the map, and the others copy their strings into it.
        unsafe {
            (api().CreateKeyValuePairs)(&mut pairs);
            for (key, value) in entries {
                (api().AddKeyValuePair)(pairs, c_string(key).as_ptr(), c_string(value).as_ptr());
            }
        }
        Self(pairs)
    }

    pub(crate) fn get(&self) -> &OrtKeyValuePairs {
        // SAFETY: the map is ours until we are dropped.
        unsafe { &*self.0 }
    }
}

impl Drop for OwnedPairs {
    fn drop(&mut self) {
        // SAFETY: the map is ours.
        unsafe { (api().ReleaseKeyValuePairs)(self.0) };
    }
}

pub(crate) fn entries(pairs: &OrtKeyValuePairs) -> BTreeMap<String, String> {
    let mut keys = ptr::null();
    let mut values = ptr::null();
    let mut len = 0;
    // SAFETY: the call gives two lists of `len` C strings, which the map owns.
    unsafe {
        (api().GetKeyValuePairs)(pairs, &mut keys, &mut values, &mut len);
        slice(keys, len).iter().zip(slice(values, len)).map(|(&key, &value)| (string(key), string(value))).collect()
    }
}

/// A session's config entries, among which are the options of its providers.
pub(crate) fn session_entries(options: &OrtSessionOptions) -> Result<BTreeMap<String, String>> {
    let pairs = OwnedPairs(get(options, api().GetSessionOptionsConfigEntries)?);
    Ok(entries(pairs.get()))
}
