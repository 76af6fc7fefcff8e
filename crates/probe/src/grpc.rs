//! The gRPC health check. Its two messages have one field each, so they are coded by hand.

use std::time::Duration;

use ferrolet_formats::GoDuration;
use http::{
    Request,
    header::{CONTENT_TYPE, TE, USER_AGENT},
};
use percent_encoding::percent_decode;
use tokio::time::{Instant, timeout_at};

use crate::{
    Fault, PROBE_AGENT,
    exchange::{self, Reply},
    socket::Endpoint,
};

/// Field 1 of `HealthCheckRequest`, a string.
const SERVICE_TAG: u8 = 0x0a;
/// Field 1 of `HealthCheckResponse`, a number.
const STATUS_TAG: u64 = 0x08;
const UNIMPLEMENTED: usize = 12;
/// The names of gRPC's status codes in Go, in the order of their numbers.
const CODES: &str = "OK Canceled Unknown InvalidArgument DeadlineExceeded NotFound AlreadyExists PermissionDenied \
    ResourceExhausted FailedPrecondition Aborted OutOfRange Unimplemented Internal Unavailable DataLoss Unauthenticated";

pub(crate) async fn probe(endpoint: &Endpoint, service: &str, limit: Duration) -> Result<(), Fault> {
    let (deadline, limit) = (Instant::now() + limit, GoDuration(limit));
    let silent =
        |_| format!("timeout: failed to connect service \"{endpoint}\" within {limit}: context deadline exceeded");
    let unreachable = |cause| format!("error: failed to connect service at \"{endpoint}\": {cause}");
    let stream = timeout_at(deadline, endpoint.connect()).await.map_err(silent).map_err(Fault::Container)?;
    let stream = stream.map_err(|fault| fault.reworded(unreachable))?;

    let request = Request::post(format!("http://{endpoint}/grpc.health.v1.Health/Check"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .header(USER_AGENT, PROBE_AGENT)
        .body(request(service).into())
        .map_err(|error| Fault::Node(error.to_string()))?;
    let timed_out = |_| Fault::Container(format!("timeout: health rpc did not complete within {limit}"));
    let reply = timeout_at(deadline, exchange::http2(Box::new(stream), request, None)).await.map_err(timed_out)?;
    verdict(&reply.map_err(|fault| fault.reworded(call_failed))?).map_err(Fault::Container)
}

fn call_failed(cause: String) -> String {
    format!("error: health rpc probe failed: {cause}")
}

fn verdict(reply: &Reply) -> Result<(), String> {
    if let Some(cause) = &reply.unfinished {
        return Err(call_failed(cause.clone()));
    }
    let detail = reply.headers.get("grpc-message").map(|text| percent_decode(text.as_bytes()).decode_utf8_lossy());
    let detail = detail.unwrap_or_default();
    match reply.headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok()) {
        Some(0) => {}
        Some(UNIMPLEMENTED) => {
            let protocol = "the grpc health protocol (grpc.health.v1.Health)";
            return Err(format!("error: this server does not implement {protocol}: {detail}"));
        }
        Some(code) => {
            let name = CODES.split(' ').nth(code).map_or_else(|| format!("Code({code})"), str::to_owned);
            return Err(call_failed(format!("rpc error: code = {name} desc = {detail}")));
        }
        None => return Err(call_failed(format!("the reply, with HTTP status {}, has no gRPC status", reply.status))),
    }
    let status = match serving_status(&reply.body).ok_or_else(|| call_failed("malformed response".into()))? {
        1 => return Ok(()),
        2 => "NOT_SERVING",
        3 => "SERVICE_UNKNOWN",
        _ => "UNKNOWN",
    };
    Err(format!("service unhealthy (responded with \"{status}\")"))
}

fn request(service: &str) -> Vec<u8> {
    let mut message = vec![SERVICE_TAG];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length.to_le_bytes()[0] | 0x80);
        length >>= 7;
    }
    message.push(length.to_le_bytes()[0]);
    message.extend(service.bytes());
    [&[0], &(message.len() as u64).to_be_bytes()[4..], &message].concat()
}

/// Reads one uncompressed frame, passing over fields that a later version may add.
fn serving_status(frame: &[u8]) -> Option<u64> {
    let (length, rest) = frame.strip_prefix(&[0])?.split_first_chunk()?;
    let mut message = rest.get(..usize::try_from(u32::from_be_bytes(*length)).ok()?)?;
    let mut status = 0;
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let skipped = match tag & 7 {
            0 if tag == STATUS_TAG => {
                status = varint(&mut message)?;
                0
            }
            0 => varint(&mut message).map(|_| 0)?,
            1 => 8,
            2 => varint(&mut message)?.try_into().ok()?,
            5 => 4,
            _ => return None,
        };
        message = message.get(skipped..)?;
    }
    Some(status)
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| byte & 0x80 == 0)? + 1);
    *bytes = rest;
    Some(digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encodes_the_service() {
        assert_eq!(request("db"), b"\0\0\0\0\x04\x0a\x02db");
        assert_eq!(request(&"x".repeat(300))[..9], *b"\0\0\0\x01\x2f\x0a\xac\x02x");
    }

    #[test]
    fn decodes_the_status() {
        let table: [(&[u8], _); _] = [
            (b"\0\0\0\0\x02\x08\x01", Some(1)),
            (b"\0\0\0\0\0", Some(0)),
            (b"\0\0\0\0\x09\x12\x02\x08\x01\x08\x02\x18\x81\x01", Some(2)),
            (b"\0\0\0\0\x03\x08\x01", None),
            (b"\0\0\0\0\x02\x12\x7f", None),
            (b"\x01\0\0\0\x02\x08\x01", None),
            (b"", None),
        ];
        for (frame, expected) in table {
            assert_eq!(serving_status(frame), expected, "{frame:?}");
        }
    }
}
