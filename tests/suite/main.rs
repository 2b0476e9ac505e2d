//! The integration tests. Each starts its own servers.

/// Makes each named `async fn(Rig)` a test on the memory store and a test on Redis.
macro_rules! on_both_stores {
    ($rig:ty: $($test:ident),* $(,)?) => {$(
        mod $test {
            #[allow(unused_imports)]
            use super::*;

            #[tokio::test]
            async fn memory() {
                super::$test(<$rig>::memory().await).await;
            }

            #[tokio::test]
            async fn redis() {
                super::$test(<$rig>::redis().await).await;
            }
        }
    )*};
}

mod app;
mod audit;
mod clocked;
mod site;

mod arguments;
mod bulk;
mod command_line;
mod conformance;
mod connections;
mod crashes;
mod deploys;
mod enqueueing;
mod flow_control;
mod flows;
mod middleware;
mod model;
mod outages;
mod results;
mod rules;
mod running;
mod schedules;
mod shutdown;
mod steps;
