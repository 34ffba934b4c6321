//! berth under real containerd, with no Kubernetes.

/// A test for each of the oldest and the newest release, from a function of the release.
macro_rules! under_each_release {
    ($($case:ident),*) => {$(
        mod $case {
            use berth_integration::{Release, SLOW};
            use berth_tests::isolated_for;

            #[test]
            fn containerd_1_6() {
                isolated_for(SLOW * 2, || super::$case(Release::V1_6));
            }

            #[test]
            fn containerd_2() {
                isolated_for(SLOW * 2, || super::$case(Release::V2));
            }
        }
    )*};
}

mod late_primary;
mod running_pods;
