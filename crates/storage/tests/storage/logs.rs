use std::{fs, io::Write, path::Path, time::Duration};

use ferrolet_backend::{ByteStream, LogOptions};
use ferrolet_storage::{
    list_dir,
    logs::{self, Limits, Stream, Writer},
    termination_message,
};
use futures_util::{StreamExt, TryStreamExt};
use proptest::{collection, prelude::*};
use tempfile::tempdir;

use crate::seeded;

async fn all(path: &Path, options: LogOptions) -> Vec<u8> {
    logs::read(path, &options, async {}).try_collect::<Vec<_>>().await.unwrap().concat()
}

async fn expect(stream: &mut ByteStream, expected: &str) {
    let mut seen = Vec::new();
    while seen.len() < expected.len() {
        seen.extend(tokio::time::timeout(Duration::from_secs(60), stream.next()).await.unwrap().unwrap().unwrap());
    }
    assert_eq!(String::from_utf8(seen).unwrap(), expected);
}

fn follow() -> LogOptions {
    LogOptions { follow: true, ..LogOptions::default() }
}

#[tokio::test]
async fn options_select_records() {
    let root = tempdir().unwrap();
    let path = root.path().join("0.log");
    let records = "2020-01-01T00:00:01Z stdout F one\nnot a record\n2020-01-01T01:00:02.5+01:00 stderr P tw\n\
                   2020-01-01T00:00:03.123456789Z stderr F o\n2020-01-01T00:00:04Z stdout F \n";
    fs::write(&path, records).unwrap();
    let stamped = "2020-01-01T00:00:01.000000000Z one\n2020-01-01T01:00:02.500000000+01:00 two\n\
                   2020-01-01T00:00:04.000000000Z \n";
    let cases = [
        (None, None, false, "one\ntwo\n\n"),
        (None, None, true, stamped),
        (Some(0), None, false, ""),
        (Some(2), None, false, "o\n\n"),
        (Some(u64::MAX), None, false, "one\ntwo\n\n"),
        (None, Some("2020-01-01T00:00:02.5Z"), false, "two\n\n"),
        (Some(3), Some("2020-01-01T00:00:03Z"), false, "o\n\n"),
    ];
    for (tail_lines, since, timestamps, expected) in cases {
        let since = since.map(|time: &str| time.parse().unwrap());
        let options = LogOptions { tail_lines, since, timestamps, ..LogOptions::default() };
        assert_eq!(String::from_utf8(all(&path, options.clone()).await).unwrap(), expected, "{options:?}");
    }
    let missing = logs::read(root.path().join("1.log"), &follow(), async {}).next().await.unwrap();
    assert_eq!(missing.unwrap_err().kind(), std::io::ErrorKind::NotFound);
}

#[tokio::test]
async fn an_endless_record_comes_in_pieces() {
    let root = tempdir().unwrap();
    let (path, text) = (root.path().join("0.log"), "x".repeat(1 << 20));
    fs::write(&path, format!("2020-01-01T00:00:01Z stdout F {text}\n2020-01-01T00:00:01Z stdout F cut")).unwrap();
    let pieces: Vec<_> = logs::read(&path, &LogOptions::default(), async {}).try_collect().await.unwrap();
    assert!(pieces.iter().all(|piece| piece.len() <= 256 << 10));
    assert!(pieces.concat() == format!("{text}\ncut").as_bytes());
}

#[tokio::test]
async fn a_tail_does_not_read_what_is_before_it() {
    let root = tempdir().unwrap();
    let path = root.path().join("0.log");
    let mut file = fs::File::options().append(true).create(true).open(&path).unwrap();
    file.set_len(1 << 40).unwrap();
    file.write_all(b"\n2020-01-01T00:00:01Z stdout F last\n").unwrap();
    assert_eq!(all(&path, LogOptions { tail_lines: Some(1), ..LogOptions::default() }).await, b"last\n");
}

#[tokio::test]
async fn a_follower_gets_each_line_once_across_rotations() {
    let root = tempdir().unwrap();
    let path = root.path().join("0.log");
    let mut writer = Writer::open(&path, Limits { file_bytes: 1, files: 4 }).unwrap();
    let (exit, exited) = tokio::sync::oneshot::channel::<()>();
    let mut stream = logs::read(&path, &follow(), async { drop(exited.await) });
    for burst in ["a\n", "b\n", "c\nd\ne\n", "f\ng\nh\ni\n"] {
        burst.split_inclusive('\n').for_each(|line| writer.write(Stream::Stdout, line.as_bytes()).unwrap());
        expect(&mut stream, burst).await;
    }
    assert_eq!(list_dir(root.path()).unwrap().len(), 4);
    writer.write(Stream::Stderr, b"end").unwrap();
    drop(exit);
    assert_eq!(stream.try_collect::<Vec<_>>().await.unwrap().concat(), b"end");
}

#[tokio::test]
async fn a_follower_gets_lines_that_reach_the_old_file_late() {
    let root = tempdir().unwrap();
    let path = root.path().join("0.log");
    let mut old = fs::File::create(&path).unwrap();
    let mut stream = logs::read(&path, &follow(), std::future::pending());
    old.write_all(b"2020-01-01T00:00:01Z stdout F a\n2020-01-01T00:00:01Z std").unwrap();
    expect(&mut stream, "a\n").await;
    fs::rename(&path, root.path().join("0.log.20200101-000001")).unwrap();
    assert_eq!(all(&path, LogOptions::default()).await, b"a\n");
    fs::write(&path, "2020-01-01T00:00:02Z stdout F c\n").unwrap();
    expect(&mut stream, "c\n").await;
    old.write_all(b"out F b\n").unwrap();
    expect(&mut stream, "b\n").await;
}

#[tokio::test]
async fn waiting_followers_are_woken_and_outnumber_inotify_instances() {
    let root = tempdir().unwrap();
    let path = root.path().join("0.log");
    let mut writer = Writer::open(&path, Limits::default()).unwrap();
    let mut streams: Vec<_> = (0..200).map(|_| logs::read(&path, &follow(), std::future::pending())).collect();
    for line in ["a\n", "b\n"] {
        let readers = futures_util::future::join_all(streams.iter_mut().map(|stream| expect(stream, line)));
        tokio::join!(readers, async {
            tokio::time::sleep(Duration::from_millis(50)).await;
            writer.write(Stream::Stdout, line.as_bytes()).unwrap();
        });
    }
}

#[test]
fn a_termination_message_is_the_end_of_the_file_or_else_of_the_log() {
    let root = tempdir().unwrap();
    let (file, log) = (root.path().join("message"), root.path().join("0.log"));
    let mut writer = Writer::open(&log, Limits::default()).unwrap();
    writer.write(Stream::Stdout, "a\n".repeat(100).as_bytes()).unwrap();
    assert_eq!(termination_message(Some(&file), None), "");
    assert_eq!(termination_message(Some(&file), Some(&log)), "a\n".repeat(80));
    writer.write(Stream::Stdout, &[b'b'; 3000]).unwrap();
    assert_eq!(termination_message(None, Some(&log)), "b".repeat(2048));
    fs::write(&file, format!("lost{}", "m".repeat(4096))).unwrap();
    assert_eq!(termination_message(Some(&file), Some(&log)), "m".repeat(4096));
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn what_is_written_is_read(writes in collection::vec(("[ \nPF\ré]{0,6}", prop_oneof![1..3usize, Just(9000)]), 0..5)) {
        let root = tempdir().unwrap();
        let path = root.path().join("0.log");
        let mut writer = Writer::open(&path, Limits::default()).unwrap();
        let writes: Vec<_> = writes.iter().map(|(text, times)| text.repeat(*times)).collect();
        writes.iter().for_each(|text| writer.write(Stream::Stdout, text.as_bytes()).unwrap());
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        prop_assert!(runtime.block_on(all(&path, LogOptions::default())) == writes.concat().as_bytes());
    }
}
