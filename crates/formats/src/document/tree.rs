//! Builds a JSON value from the YAML parser's events, within limits, and notes the line of each field.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, StrInput, Tag};

use super::{Document, DocumentError, MAX_BYTES, scalar};

const MAX_DEPTH: usize = 64;
/// Roughly the memory that a document may take once its aliases are expanded.
const MAX_WEIGHT: usize = 3 * MAX_BYTES;
/// What a value weighs apart from its text.
const NODE_WEIGHT: usize = 256;
const MAX_WARNINGS: usize = 20;

/// Where a field or list item was written.
#[derive(Clone, Debug)]
pub(super) struct Place {
    parent: Option<usize>,
    /// `.key` or `[index]`.
    step: String,
    line: usize,
}

pub(super) fn line_of(places: &[Place], path: &str) -> Option<usize> {
    let path = format!(".{path}");
    let (mut found, mut rest) = (None, path.as_str());
    // Keys may hold dots, so take the longest step that fits; of repeated keys, the last.
    while let Some((index, after)) = (places.iter().enumerate().rev())
        .filter(|(_, place)| place.parent == found)
        .filter_map(|(index, place)| Some((index, rest.strip_prefix(&place.step)?)))
        .filter(|(_, after)| after.is_empty() || after.starts_with(['.', '[']))
        .min_by_key(|(_, after)| after.len())
    {
        (found, rest) = (Some(index), after);
    }
    found.map(|index| places[index].line)
}

pub(super) fn build_all(text: &str) -> Result<Vec<Document>, DocumentError> {
    let (mut builder, mut documents) = (Builder::new(text), Vec::new());
    loop {
        match builder.next_document()? {
            Value::Null => return Ok(documents),
            value => documents.push(Document { value, ..std::mem::take(&mut builder.document) }),
        }
    }
}

pub(super) fn build(text: &str) -> Result<Document, DocumentError> {
    let mut builder = Builder::new(text);
    builder.document.value = builder.next_document()?;
    let end = builder.line;
    let mut document = std::mem::take(&mut builder.document);
    if !matches!(builder.next_document(), Ok(Value::Null)) {
        document.warnings.push(format!("line {end}: only the first document is read, and the rest is ignored"));
    }
    Ok(document)
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    line: usize,
    weight: usize,
    anchors: BTreeMap<usize, Value>,
    document: Document,
}

impl<'a> Builder<'a> {
    fn new(text: &'a str) -> Self {
        let mut options = Options::default();
        // As in libyaml: `key: |` at the very end of a file gains no newline.
        options.block_scalar_eof_without_line_feed = true;
        let parser = Parser::new_from_str_with_options(text.strip_prefix('\u{feff}').unwrap_or(text), options);
        Self { parser, line: 1, weight: 0, anchors: BTreeMap::new(), document: Document::default() }
    }

    fn malformed(&self, cause: impl Into<String>) -> DocumentError {
        DocumentError::Malformed { line: self.line, cause: cause.into() }
    }

    /// The next event that opens or closes a value, or ends the input.
    fn next(&mut self) -> Result<Event<'a>, DocumentError> {
        while let Some(next) = self.parser.next_event() {
            let (event, span) =
                next.map_err(|error| DocumentError::Malformed { line: error.marker().line(), cause: error.info() })?;
            self.line = span.start.line();
            if event.is_node() || matches!(event, Event::SequenceEnd | Event::MappingEnd) {
                return Ok(event);
            }
        }
        Ok(Event::StreamEnd)
    }

    /// The next document that is not empty, or `Null`.
    fn next_document(&mut self) -> Result<Value, DocumentError> {
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(Value::Null),
                event => match self.node(event, None, 0)? {
                    Value::Null => {}
                    value => return Ok(value),
                },
            }
        }
    }

    fn node(&mut self, event: Event<'a>, place: Option<usize>, depth: usize) -> Result<Value, DocumentError> {
        self.charge(event.scalar().map_or(0, |(text, _)| text.len()), depth)?;
        let anchor = event.anchor_id();
        let value = match event {
            Event::Scalar(text, style, _, tag) => self.scalar(&text, style, tag.as_deref())?,
            Event::SequenceStart(..) => self.sequence(place, depth + 1)?,
            Event::MappingStart(..) => self.mapping(place, depth + 1)?,
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).cloned();
                let value = value.ok_or_else(|| self.malformed("an alias refers to a value that contains it"))?;
                self.charge_copy(&value, depth)?;
                value
            }
            _ => return Err(self.malformed("the document ends too soon")),
        };
        if let Some(anchor) = anchor {
            self.charge_copy(&value, depth)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn scalar(&self, text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, DocumentError> {
        match tag.map(Tag::core_suffix) {
            None if style != ScalarStyle::Plain => Ok(text.into()),
            Some(Some("str")) => Ok(text.into()),
            None | Some(Some(_)) => scalar::resolve(text).map_err(|cause| self.malformed(cause)),
            Some(None) => Err(self.malformed("only YAML's core tags, such as !!str, are supported")),
        }
    }

    fn sequence(&mut self, parent: Option<usize>, depth: usize) -> Result<Value, DocumentError> {
        let mut items = Vec::new();
        loop {
            let event = self.next()?;
            if event == Event::SequenceEnd {
                return Ok(items.into());
            }
            let place = self.place(parent, format!("[{}]", items.len()));
            items.push(self.node(event, Some(place), depth)?);
        }
    }

    fn mapping(&mut self, parent: Option<usize>, depth: usize) -> Result<Value, DocumentError> {
        let mut fields = Map::new();
        let mut has_merged = false;
        loop {
            let event = self.next()?;
            if event == Event::MappingEnd {
                return Ok(fields.into());
            }
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = match self.node(event, parent, depth)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err(self.malformed("a key must be text, not a list, a map or null")),
            };
            if fields.contains_key(&key) && !has_merged && self.document.warnings.len() < MAX_WARNINGS {
                self.document.warnings.push(format!("line {}: {key:?} is repeated, and the last one wins", self.line));
            }
            let place = self.place(parent, format!(".{key}"));
            let event = self.next()?;
            let value = self.node(event, Some(place), depth)?;
            if is_merge {
                self.merge(value, &mut fields)?;
                has_merged = true;
            } else {
                fields.insert(key, value);
            }
        }
    }

    /// As in go-yaml 2, a merge overrides the keys written above it, and the first of several maps wins.
    fn merge(&self, source: Value, fields: &mut Map<String, Value>) -> Result<(), DocumentError> {
        let sources = if let Value::Array(sources) = source { sources } else { vec![source] };
        for source in sources.into_iter().rev() {
            let Value::Object(source) = source else { return Err(self.malformed("<< needs a map or a list of maps")) };
            fields.extend(source);
        }
        Ok(())
    }

    fn place(&mut self, parent: Option<usize>, step: String) -> usize {
        self.document.places.push(Place { parent, step, line: self.line });
        self.document.places.len() - 1
    }

    fn charge(&mut self, text_len: usize, depth: usize) -> Result<(), DocumentError> {
        self.weight += NODE_WEIGHT + text_len;
        if depth > MAX_DEPTH {
            Err(self.malformed(format!("nested more than {MAX_DEPTH} levels deep")))
        } else if self.weight > MAX_WEIGHT {
            Err(self.malformed("too many values, counting those that aliases repeat"))
        } else {
            Ok(())
        }
    }

    fn charge_copy(&mut self, value: &Value, depth: usize) -> Result<(), DocumentError> {
        self.charge(value.as_str().map_or(0, str::len), depth)?;
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.charge_copy(item, depth + 1)),
            Value::Object(fields) => fields.iter().try_for_each(|(key, value)| {
                self.charge(key.len(), depth)?;
                self.charge_copy(value, depth + 1)
            }),
            _ => Ok(()),
        }
    }
}
