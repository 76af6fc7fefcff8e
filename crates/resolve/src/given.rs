//! ConfigMaps and Secrets that a node without an API server is handed.

use std::{collections::BTreeMap, fmt, sync::Arc};

use ferrolet_backend::api::{ConfigMap, Secret};

use crate::source::{Kind, Object};

/// All the objects that there are. They never change.
#[derive(Clone)]
pub struct GivenObjects(BTreeMap<(Kind, String, String), Object>);

impl GivenObjects {
    /// Each object has its name and namespace.
    pub fn new(config_maps: Vec<ConfigMap>, secrets: Vec<Secret>) -> Self {
        let key = |kind, namespace: &Option<String>, name: &Option<String>| {
            (kind, namespace.clone().unwrap_or_default(), name.clone().unwrap_or_default())
        };
        let mut objects = BTreeMap::new();
        for it in config_maps {
            objects.insert(
                key(Kind::ConfigMap, &it.metadata.namespace, &it.metadata.name),
                Object::ConfigMap(Arc::new(it)),
            );
        }
        for it in secrets {
            objects.insert(key(Kind::Secret, &it.metadata.namespace, &it.metadata.name), Object::Secret(Arc::new(it)));
        }
        Self(objects)
    }

    pub(crate) fn get(&self, kind: Kind, namespace: &str, name: &str) -> Option<Object> {
        self.0.get(&(kind, namespace.into(), name.into())).cloned()
    }
}

impl fmt::Debug for GivenObjects {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_list().entries(self.0.keys()).finish()
    }
}
