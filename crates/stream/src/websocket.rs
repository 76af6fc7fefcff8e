//! Kubernetes' channels over WebSocket: each message begins with the number of its channel.

use std::{future::ready, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use ferrolet_backend::Duplex;
use futures_util::{SinkExt, StreamExt, stream};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
    },
};

use crate::wire::{CHUNK, Incoming, Outgoing, Reader, Writer, protocol_error};

/// The stock server's limit. Some client libraries send a whole file as one message.
const MAX_MESSAGE: usize = 32 * 1024 * 1024;
/// From version 5, a message on this channel ends the channel that it names.
const CLOSE_CHANNEL: u8 = 255;

pub(crate) async fn open(connection: Box<dyn Duplex>, base64: bool) -> (Reader, Writer) {
    let config = WebSocketConfig::default()
        .read_buffer_size(CHUNK / 2)
        .write_buffer_size(2 * CHUNK)
        .max_frame_size(Some(MAX_MESSAGE))
        .max_message_size(Some(MAX_MESSAGE));
    let (writer, reader) = WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await.split();
    let reader = reader.filter_map(move |message| {
        ready(message.map_err(io::Error::other).and_then(|message| decode(message, base64)).transpose())
    });
    let writer =
        writer.sink_map_err(io::Error::other).with_flat_map(move |message| stream::iter(encode(message, base64)));
    (Box::pin(reader), Box::pin(writer))
}

fn decode(message: Message, base64: bool) -> io::Result<Option<Incoming>> {
    let mut data = match message {
        Message::Binary(data) => data,
        Message::Text(text) => text.into(),
        _ => return Ok(None),
    };
    let Ok(mut channel) = data.try_get_u8() else { return Ok(None) };
    if base64 {
        channel = channel.wrapping_sub(b'0');
        data = BASE64_STANDARD.decode(&data).map_err(|error| protocol_error(format!("bad base64: {error}")))?.into();
    }
    Ok(Some(match (channel, &*data) {
        (CLOSE_CHANNEL, &[ended]) => Incoming::End(ended.into()),
        _ => Incoming::Data(channel.into(), data),
    }))
}

/// Channels exist from the start and end with the connection, so only some messages have a form here.
fn encode(message: Outgoing, base64: bool) -> Option<io::Result<Message>> {
    Some(match message {
        Outgoing::Data(channel, data) => u8::try_from(channel).map_err(io::Error::other).map(|channel| {
            if base64 {
                let mut text = String::from(char::from(channel.wrapping_add(b'0')));
                BASE64_STANDARD.encode_string(&data, &mut text);
                Message::text(text)
            } else {
                Message::binary([&[channel], &*data].concat())
            }
        }),
        Outgoing::Ping(_) => Ok(Message::Ping(Bytes::new())),
        Outgoing::Goodbye => Ok(Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))),
        Outgoing::Accept(_) | Outgoing::Refuse(_) | Outgoing::End(_) => return None,
    })
}
