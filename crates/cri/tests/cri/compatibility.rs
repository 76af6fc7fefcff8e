//! Keeps the table of pod fields in `docs/compatibility.md` true.
//!
//! The fields are learned by driving `PodSpec`'s own `Deserialize`, so one that a newer API adds fails here.

use std::collections::{BTreeMap, BTreeSet};

use ferrolet_backend::{Feature, NodeBackend, api::PodSpec};
use ferrolet_rules::admission::check_support;
use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeSeed, IntoDeserializer, MapAccess, SeqAccess, Visitor,
        value::{Error, MapDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Value, json};

use crate::fake::Node;

const PAGE: &str = include_str!("../../../../docs/compatibility.md");
/// Every string of the sample. It also passes for a time.
const TEXT: &str = "1970-01-01T00:00:00Z";

/// A field: the name of its object's type, and its own.
type Field = (&'static str, &'static str);

/// Gives a value with everything set and one item in each list, and notes the way to each field.
struct Explorer<'a> {
    way: Vec<Field>,
    found: &'a mut Vec<Vec<Field>>,
}

impl<'de> Deserializer<'de> for Explorer<'_> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        object: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(Fields { object, names, explorer: self })
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(OneItem(Some(self)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new(std::iter::empty::<(&str, &str)>()))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(true)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i32(1)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i64(1)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(TEXT)
    }

    forward_to_deserialize_any! {
        i8 i16 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct tuple tuple_struct enum identifier
        ignored_any
    }
}

struct Fields<'a> {
    object: &'static str,
    names: &'static [&'static str],
    explorer: Explorer<'a>,
}

impl<'de> MapAccess<'de> for Fields<'_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        self.names.first().map(|name| seed.deserialize(name.into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        let way = [&self.explorer.way[..], &[(self.object, *self.names.split_off_first().unwrap())]].concat();
        self.explorer.found.push(way.clone());
        seed.deserialize(Explorer { way, found: self.explorer.found })
    }
}

struct OneItem<'a>(Option<Explorer<'a>>);

impl<'de> SeqAccess<'de> for OneItem<'_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        self.0.take().map(|explorer| seed.deserialize(explorer)).transpose()
    }
}

/// The page's class for each field.
fn documented() -> BTreeMap<Field, &'static str> {
    let table = PAGE.lines().skip_while(|line| !line.starts_with("| Object |")).skip(2);
    let (mut classes, mut object) = (BTreeMap::new(), "");
    for row in table.take_while(|line| line.starts_with('|')) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        object = if cells[1].is_empty() { object } else { cells[1] };
        assert!(["honoured", "refused", "without effect"].contains(&cells[2]), "{row}");
        for name in cells[3].split(", ").map(|name| name.trim_matches('`')) {
            assert_eq!(classes.insert((object, name), cells[2]), None, "{object}.{name} is listed twice");
        }
    }
    classes
}

/// A spec with everything set, and the way to each field that lies in honoured ones only.
fn explore(classes: &BTreeMap<Field, &str>) -> (Value, Vec<Vec<Field>>) {
    let mut found = Vec::new();
    let sample = PodSpec::deserialize(Explorer { way: Vec::new(), found: &mut found }).unwrap();
    found.retain(|way| way.iter().rev().skip(1).all(|field| classes.get(field) == Some(&"honoured")));
    (json!(sample), found)
}

/// The least of `sample` that sets the field at the end of `way`.
fn only(sample: &Value, way: &[Field]) -> Value {
    match (sample, way) {
        (Value::Array(items), _) => json!([only(&items[0], way)]),
        (_, [(_, name), rest @ ..]) => json!({*name: only(&sample[name], rest)}),
        (Value::Object(_), []) => json!({}),
        (_, []) => sample.clone(),
    }
}

#[test]
fn the_page_lists_every_field_and_no_other() {
    let classes = documented();
    let listed: BTreeSet<_> = classes.keys().collect();
    let (_, ways) = explore(&classes);
    let real: BTreeSet<_> = ways.iter().filter_map(|way| way.last()).collect();
    let (missing, stale): (Vec<_>, Vec<_>) = (real.difference(&listed).collect(), listed.difference(&real).collect());
    assert!(missing.is_empty() && stale.is_empty(), "missing: {missing:?}; not in the API: {stale:?}");
}

#[tokio::test]
async fn a_pod_is_refused_for_the_fields_that_the_page_says_and_no_other() {
    let by_the_node = [Feature::InitContainers, Feature::Sidecars, Feature::Probes, Feature::Hooks];
    let features = [&Node::up().runtime.capabilities().features[..], &by_the_node].concat();
    let classes = documented();
    let (sample, ways) = explore(&classes);
    for way in ways {
        let mut spec = only(&sample, &way);
        if let Some(volume) = spec.pointer_mut("/volumes/0") {
            // A volume counts only if it is mounted, and must have a kind.
            if matches!(way[..], [_] | [_, (_, "name")]) {
                volume["emptyDir"] = json!({});
            }
            volume["name"] = TEXT.into();
            spec["containers"] = json!([{"volumeMounts": [{"name": TEXT}]}]);
        }
        let verdict = check_support(&serde_json::from_value(json!({"spec": spec})).unwrap(), &features);
        let said = classes.get(way.last().unwrap());
        assert_eq!(verdict.is_err(), said == Some(&"refused"), "{way:?} is listed as {said:?}, and gives {verdict:?}");
    }
}
