//! The DRA driver.

use std::{io, ops::Deref, path::Path, sync::Arc};

use ferrolet_devices::api::dra::*;
use ferrolet_grpc::Router;

use crate::{Controls, Desk, bind};

/// A driver that finds the requests `a` and `b` in every claim, and gives each the CDI device `<driver>/part=<request>`.
pub struct DraDriver(Controls);

impl DraDriver {
    /// Starts one that waits to be found in `plugins_registry`, and offers `v1.DRAPlugin` or `v1beta1.DRAPlugin`.
    pub fn start(registry: &Path, name: &str, service: &str) -> io::Result<Self> {
        let desk = Arc::<Desk>::default();
        let (preparing, unpreparing, driver) = (desk.clone(), desk.clone(), name.to_owned());
        let router = Router::default()
            .unary(move |PrepareRequest { claims }| {
                let prepared =
                    Prepared { devices: ["a", "b"].map(|it| device(&driver, it)).into(), error: String::new() };
                let answers = claims.iter().map(|claim| (claim.uid.clone(), prepared.clone())).collect();
                preparing.clone().answer(format!("prepare {}", names(&claims)), PrepareResponse { claims: answers })
            })
            .unary(move |UnprepareRequest { claims }| {
                let answers = claims.iter().map(|claim| (claim.uid.clone(), Unprepared::default())).collect();
                let call = format!("unprepare {}", names(&claims));
                unpreparing.clone().answer(call, UnprepareResponse { claims: answers })
            });
        let [new, old] = &SERVICES;
        let router = match service == old.name {
            // It does not answer the version that it did not offer.
            true => router.alias(old.prepare, new.prepare).alias(old.unprepare, new.unprepare).alias(new.prepare, ""),
            false => router,
        };
        let (router, socket) = (desk.introduce(router, "DRAPlugin", name, service), registry.join(name));
        let work = async move { bind(&socket).map(|listener| drop(tokio::spawn(router.serve(listener)))) };
        Controls::run(desk, work).map(Self)
    }
}

impl Deref for DraDriver {
    type Target = Controls;

    fn deref(&self) -> &Controls {
        &self.0
    }
}

fn device(driver: &str, request: &str) -> Device {
    Device {
        request_names: vec![request.into()],
        pool_name: "pool".into(),
        device_name: request.into(),
        cdi_device_ids: vec![format!("{driver}/part={request}")],
    }
}

fn names(claims: &[Claim]) -> String {
    claims.iter().map(|claim| claim.name.as_str()).collect::<Vec<_>>().join(",")
}
