//! Every feature gate that a 1.34 kubelet accepts, and what becomes of one that is changed from its default.

use crate::table::Class::{self, Harmless, Honoured, Refused};

/// Gates that share a default and a fate.
pub(crate) struct Gates {
    pub class: Class,
    /// `None` for a switch that changes other gates whichever way it is set.
    pub default: Option<bool>,
    pub note: &'static str,
    /// Separated by white space.
    pub names: &'static str,
}

/// The group that holds the gate of this name.
pub(crate) fn find(name: &str) -> Option<&'static Gates> {
    GATES.iter().find(|gates| gates.names.split_whitespace().any(|known| known == name))
}

const LOCKED: &str = "Kubernetes 1.34 locks the gate to its default.";
const MANAGERS: &str = "The gate governs the resource managers as in the kubelet.";
const ELSEWHERE: &str = "The gate concerns only the control plane, Windows or the kubelet's Go libraries.";

pub(crate) static GATES: &[Gates] = &[
    Gates {
        class: Honoured,
        default: Some(true),
        note: MANAGERS,
        names: "CPUManagerPolicyBetaOptions DisableCPUQuotaWithExclusiveCPUs TopologyManagerPolicyBetaOptions \
                TopologyManagerPolicyOptions",
    },
    Gates {
        class: Honoured,
        default: Some(false),
        note: MANAGERS,
        names: "CPUManagerPolicyAlphaOptions TopologyManagerPolicyAlphaOptions",
    },
    Gates {
        class: Refused,
        default: Some(false),
        note: "The feature is not built.",
        names: "AllAlpha AllowDNSOnlyNodeCSR AllowOverwriteTerminationGracePeriodSeconds \
                ClusterTrustBundleProjection ComponentFlagz ComponentStatusz ContainerRestartRules \
                ContainerStopSignals CSIVolumeHealth CustomCPUCFSQuotaPeriod \
                DRAExtendedResource EnvFiles EventedPLEG GitRepoVolumeDriver HostnameOverride ImageVolume \
                InPlacePodVerticalScalingExclusiveCPUs InPlacePodVerticalScalingExclusiveMemory \
                InTreePluginPortworxUnregister KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages \
                KubeletInUserNamespace KubeletRegistrationGetOnExistsOnly \
                LocalStorageCapacityIsolationFSQuotaMonitoring LoggingAlphaOptions MemoryQoS \
                MutableCSINodeAllocatableCount NodeLogQuery PodAndContainerStatsFromCRI PodCertificateRequest \
                PodLogsQuerySplitStreams QOSReserved ReduceDefaultCrashLoopBackOffDecay ResourceHealthStatus \
                RuntimeClassInImageCriApi SELinuxMount",
    },
    Gates {
        class: Refused,
        default: Some(true),
        note: "Turning the feature off is not built.",
        names: "DisableNodeKubeProxyVersion ExecProbeTimeout InPlacePodVerticalScaling KubeletFineGrainedAuthz \
                KubeletPSI KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders PodLevelResources \
                PodObservedGenerationTracking PodReadyToStartContainersCondition PreventStaticPodAPIReferences \
                ReloadKubeletServerCertificateFile SupplementalGroupsPolicy SystemdWatchdog UserNamespacesSupport",
    },
    Gates {
        class: Harmless,
        default: Some(true),
        note: "The feature is not built, or needs a setting of its own, so turning the gate off changes nothing.",
        names: "ContainerCheckpoint GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority ImageMaximumGCAge \
                RotateKubeletServerCertificate SELinuxChangePolicy SELinuxMountReadWriteOncePod",
    },
    Gates {
        class: Harmless,
        default: Some(true),
        note: "The feature stays on, and does nothing until a pod or a client asks for it.",
        names: "DynamicResourceAllocation KubeletPodResourcesDynamicResources KubeletPodResourcesGet \
                KubeletPodResourcesListUseActivePods",
    },
    Gates { class: Refused, default: None, note: "Name each gate instead.", names: "AllBeta" },
    Gates {
        class: Harmless,
        default: Some(true),
        note: ELSEWHERE,
        names: "AggregatedDiscoveryRemoveBetaType AllowParsingUserUIDFromCertAuth APIResponseCompression \
                APIServerIdentity ContextualLogging DeclarativeValidation DetectCacheInconsistency \
                DisableAllocatorDualWrite DRAAdminAccess DRAPrioritizedList DRAResourceClaimDeviceStatus \
                DRASchedulerFilterTimeout ExternalServiceAccountTokenSigner InOrderInformers JobManagedBy \
                ListFromCacheSnapshot LoggingBetaOptions MatchLabelKeysInPodTopologySpread \
                MatchLabelKeysInPodTopologySpreadSelectorMerge OpenAPIEnums PodDeletionCost PortForwardWebsockets \
                PreferSameTrafficDistribution ProcMountType RemoteRequestHeaderUID SchedulerAsyncPreemption \
                SchedulerPopFromBackoffQ ServiceAccountNodeAudienceRestriction SizeBasedListCostEstimate \
                StatefulSetSemanticRevisionComparison StorageNamespaceIndex StorageVersionHash \
                StructuredAuthenticationConfigurationEgressSelector TokenRequestServiceAccountUIDValidation \
                TranslateStreamCloseWebsocketRequests UnauthenticatedHTTP2DOSMitigation VolumeAttributesClass \
                WatchList WindowsGracefulNodeShutdown",
    },
    Gates {
        class: Harmless,
        default: Some(false),
        note: ELSEWHERE,
        names: "AllowInsecureKubeletCertificateSigningRequests AllowUnsafeMalformedObjectDeletion \
                APIServingWithRoutine CBORServingAndStorage ClearingNominatedNodeNameAfterBinding ClientsAllowCBOR \
                ClientsPreferCBOR CloudControllerManagerWebhook ClusterTrustBundle ConcurrentWatchObjectDecode \
                CoordinatedLeaderElection CrossNamespaceVolumeDataSource DeclarativeValidationTakeover \
                DeploymentReplicaSetTerminatingReplicas DRAConsumableCapacity DRADeviceBindingConditions \
                DRADeviceTaints DRAPartitionableDevices HPAConfigurableTolerance HPAScaleToZero \
                InformerResourceVersion InPlacePodVerticalScalingAllocatedStatus KMSv1 MaxUnavailableStatefulSet \
                MutatingAdmissionPolicy NominatedNodeNameForExpectation PodTopologyLabelsAdmission \
                RelaxedServiceNameValidation SchedulerAsyncAPICalls SeparateCacheWatchRPC StorageCapacityScoring \
                StorageVersionAPI StorageVersionMigrator StrictIPCIDRValidation UnknownVersionInteroperabilityProxy \
                UserNamespacesPodSecurityStandards WatchCacheInitializationPostStartHook WatchListClient \
                WindowsCPUAndMemoryAffinity WindowsHostNetwork",
    },
    Gates {
        class: Refused,
        default: Some(true),
        note: LOCKED,
        names: "AnonymousAuthConfigurableEndpoints AnyVolumeDataSource APIServerTracing AuthorizeNodeWithSelectors \
                AuthorizeWithSelectors BtreeWatchCache ComponentSLIs ConsistentListFromCache CPUManagerPolicyOptions \
                CRDValidationRatcheting CronJobsScheduledAnnotation CSIMigrationPortworx \
                CustomResourceFieldSelectors HonorPVReclaimPolicy JobBackoffLimitPerIndex JobPodReplacementPolicy \
                JobSuccessPolicy KubeletCgroupDriverFromCRI KubeletTracing LoadBalancerIPMode LogarithmicScaleDown \
                MatchLabelKeysInPodAffinity MemoryManager MultiCIDRServiceAllocator NFTablesProxyMode \
                NodeInclusionPolicyInPodTopologySpread NodeSwap OrderedNamespaceDeletion PodIndexLabel \
                PodLifecycleSleepAction PodLifecycleSleepActionAllowZero PodSchedulingReadiness \
                ProbeHostPodSecurityStandards RecoverVolumeExpansionFailure RecursiveReadOnlyMounts \
                RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation ResilientWatchCacheInitialization \
                RetryGenerateName SchedulerQueueingHints SeparateTaintEvictionController ServiceAccountTokenJTI \
                ServiceAccountTokenNodeBinding ServiceAccountTokenNodeBindingValidation \
                ServiceAccountTokenPodNodeInfo ServiceTrafficDistribution SidecarContainers SizeMemoryBackedVolumes \
                StatefulSetAutoDeletePVC StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf \
                StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks StructuredAuthenticationConfiguration \
                StructuredAuthorizationConfiguration TopologyAwareHints WinDSR WinOverlay",
    },
    Gates {
        class: Refused,
        default: Some(false),
        note: LOCKED,
        names: "AllowServiceLBStatusOnNonLB WatchFromStorageWithoutResourceVersion",
    },
];
