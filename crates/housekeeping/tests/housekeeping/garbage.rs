//! The periodic collection of images.

use ferrolet_backend::Pressure;
use ferrolet_housekeeping::{ImagePolicy, StoredImage};
use tokio::time::sleep;

use crate::rig::*;

async fn collect(images: Vec<StoredImage>, high_percent: u32, max_minutes: Option<u32>) -> Vec<String> {
    let (rig, mut settings) = (Rig::new(&[]), settings(&[]));
    let max_age = max_minutes.map(|minutes| minutes * 60 * SECOND);
    settings.images = ImagePolicy { high_percent, low_percent: 80, min_age: 120 * SECOND, max_age };
    rig.world.send_modify(|world| world.images = images);
    rig.play(&settings, Pressure::default(), sleep(700 * SECOND)).await
}

#[tokio::test(start_paused = true)]
async fn old_images_go_until_the_low_mark_is_reached() {
    let images = vec![image("used", 660, true), image("a", 80, false), image("b", 80, false), image("c", 80, false)];
    assert_eq!(collect(images, 85, None).await, ["0 FreeDiskSpaceFailed", "300 remove image a", "300 remove image b"]);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_stays_spares_no_other_and_is_reported() {
    let images = vec![image("locked", 800, false), image("a", 100, false)];
    assert_eq!(collect(images, 85, None).await, ["0 FreeDiskSpaceFailed", "300 remove image a", "300 ImageGCFailed"]);
}

#[tokio::test(start_paused = true)]
async fn an_image_past_the_maximum_age_goes_from_an_empty_disk() {
    assert_eq!(collect(vec![image("used", 1, true), image("a", 1, false)], 100, Some(7)).await, ["600 remove image a"]);
}

#[tokio::test(start_paused = true)]
async fn an_image_that_comes_into_use_during_a_slow_pass_stays() {
    let (rig, mut settings) = (Rig::new(&[]), settings(&[]));
    settings.images.high_percent = 85;
    rig.world.send_modify(|world| {
        world.images =
            vec![image("used", 700, true), image("a", 50, false), image("b", 99, false), image("c", 99, false)];
        world.removal_time = 20 * SECOND;
    });
    let script = async {
        sleep(10 * SECOND).await;
        rig.world.send_modify(|world| world.images.iter_mut().for_each(|image| image.in_use |= image.id == "b"));
        sleep(100 * SECOND).await;
    };
    assert_eq!(rig.play(&settings, Pressure::default(), script).await, ["0 remove image a", "20 remove image c"]);
}
