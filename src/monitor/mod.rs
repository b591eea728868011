//! All that tells a user what an instance is doing, or has done.
//!
//! The daemons only count. An [`overview`] adds up their answers, and the rest are views of one: a
//! [`table`], a [`summary`], a [`report`] or [`metrics`]. Text that users chose is escaped on its
//! way to a terminal or a page.

mod benefit;
mod chart;
pub(crate) mod final_report;
pub(crate) mod logs;
mod metrics;
pub(crate) mod metrics_server;
pub(crate) mod overview;
mod page;
mod report;
pub(crate) mod summary;
pub(crate) mod table;
