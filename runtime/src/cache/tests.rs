use std::fs;
use std::time::{Duration, SystemTime};

use super::*;

fn file_of(cache: &Cache, kind: Kind, key: &[u8]) -> PathBuf {
    files::path(cache.folder().unwrap(), kind, &entry::full_key(key))
}

fn totals(cache: &Cache) -> (usize, u64) {
    cache.usage().iter().fold((0, 0), |(entries, bytes), usage| (entries + usage.entries, bytes + usage.bytes))
}

#[test]
fn entries_outlive_their_writer_and_kinds_are_apart() {
    let folder = tempfile::tempdir().unwrap();
    let writer = Cache::at(folder.path().join("not/there/yet"));
    writer.put(Kind::Kernel, b"key", b"old");
    writer.put(Kind::Kernel, b"key", b"new");
    writer.put(Kind::Tuning, b"", b"");

    let reader = Cache::at(writer.folder().unwrap());
    assert_eq!(reader.get(Kind::Kernel, b"key").unwrap(), b"new");
    assert_eq!(reader.get(Kind::Tuning, b"").unwrap(), b"");
    assert_eq!(reader.get(Kind::Tuning, b"key"), None);
    assert_eq!(reader.usage().iter().map(|usage| usage.entries).collect::<Vec<_>>(), [1, 0, 1]);
}

#[test]
fn a_damaged_entry_is_a_miss_until_it_is_rebuilt() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    cache.put(Kind::Kernel, b"key", b"value");
    let path = file_of(&cache, Kind::Kernel, b"key");
    let whole = fs::read(&path).unwrap();
    let flipped = (0..whole.len()).map(|at| [&whole[..at], &[whole[at] ^ 1], &whole[at + 1..]].concat());
    let cut = (0..whole.len()).map(|len| whole[..len].to_vec());
    let foreign = [entry::content(&entry::full_key(b"kez"), b"value"), entry::content(b"ferrule 0.0.0\0key", b"value")];
    for damaged in flipped.chain(cut).chain(foreign) {
        fs::write(&path, &damaged).unwrap();
        assert_eq!(cache.get(Kind::Kernel, b"key"), None, "{damaged:?}");
    }
    cache.put(Kind::Kernel, b"key", b"value");
    assert_eq!(cache.get(Kind::Kernel, b"key").unwrap(), b"value");
}

#[test]
fn a_folder_that_cannot_be_written_keeps_nothing() {
    // A file in the folder's place refuses even the superuser.
    let file = tempfile::NamedTempFile::new().unwrap();
    for cache in [Cache::at(file.path()), Cache::disabled()] {
        cache.put(Kind::Kernel, b"key", b"value");
        assert_eq!((cache.get(Kind::Kernel, b"key"), totals(&cache)), (None, (0, 0)));
        cache.clear().unwrap();
    }
}

#[test]
fn the_least_recently_used_go_first() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path()).with_limit(10_000);
    for key in 0..100 {
        cache.put(Kind::ALL[usize::from(key) % 3], &[key], &[key; 500]);
        assert!(totals(&cache).1 <= 10_000);
        assert!(cache.get(Kind::Kernel, &[0]).is_some(), "lost after {key}");
    }
    assert!(cache.get(Kind::Kernel, &[3]).is_none() && cache.get(Kind::Kernel, &[99]).is_some());

    let before = totals(&cache);
    cache.put(Kind::Kernel, b"too large", &[0; 10_000]);
    assert!(totals(&cache) == before && before.1 > 8_000);
}

#[test]
fn only_ferrules_own_files_are_removed() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path());
    cache.put(Kind::Kernel, b"key", b"value");
    let [fresh, abandoned] =
        ["1-1.draft", "1-2.draft"].map(|end| file_of(&cache, Kind::Kernel, b"").with_extension(end));
    let others = ["notes.txt", "kernels/mine.entry"].map(|name| folder.path().join(name));
    for path in others.iter().chain([&fresh]) {
        fs::write(path, "text").unwrap();
    }
    fs::File::create(&abandoned).unwrap().set_modified(SystemTime::now() - Duration::from_secs(86_400)).unwrap();

    Cache::at(folder.path()).put(Kind::Tuning, b"key", b"value");
    assert!(fresh.exists() && !abandoned.exists() && totals(&cache).0 == 2);
    cache.clear().unwrap();
    assert!(!fresh.exists() && others.iter().all(|path| path.exists()) && totals(&cache) == (0, 0));
}

#[test]
fn readers_see_whole_values_while_others_write() {
    let folder = tempfile::tempdir().unwrap();
    Cache::at(folder.path()).put(Kind::Pipelines, b"key", &[0; 50_000]);
    std::thread::scope(|scope| {
        for writer in 0..4 {
            let cache = Cache::at(folder.path());
            scope.spawn(move || {
                for _ in 0..50 {
                    cache.put(Kind::Pipelines, b"key", &[writer; 50_000]);
                    let value = cache.get(Kind::Pipelines, b"key").unwrap();
                    assert_eq!(value, [value[0]; 50_000]);
                }
            });
        }
    });
}
