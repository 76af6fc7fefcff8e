/* The kernel maps code in blocks of 64 KiB or more, so one function that runs makes all its neighbours resident.
   Of the code that hot.ld leaves, this puts each optional feature's side by side, and a node pays only for those it uses.
   A pattern that no longer matches costs memory and nothing else. */
SECTIONS {
  .text.features : {
    /* Start-up. */
    *(.text.*saphyr* .text.*granit* .text.*annotate_snippets* .text.*encoding_rs* .text.*16ferrolet_formats8document*)
    *(.text.*clap_* .text.*ferrolet_config* .text.*kube_client*config* .text.*rcgen* .text.*yasna*)

    /* Errors, debugging, and sorts of long lists. */
    *(.text.*fmt..Debug* .text.*error..Error* .text.*anyhow* .text.*serde_path_to_error*)
    *(.text.*addr2line* .text.*gimli* .text.*backtrace* .text.*rustc_demangle* .text.*miniz_oxide*)
    *(.text.*5slice4sort*quicksort* .text.*5slice4sort*drift* .text.*5slice4sort*merge* .text.*5slice4sort*pivot*
      .text.*5slice4sort*heapsort* .text.*5slice4sort*small_sort*)

    /* Features, one to a line. */
    *(.text.*regex* .text.*aho_corasick* .text.*jsonpath* .text.*pest*)
    *(.text.*8ferrolet6doctor*)
    *(.text.*8ferrolet7explain* .text.*ferrolet_explain*)
    *(.text.*ferrolet_fleet* .text.*ferrolet_sim*)
    *(.text.*8ferrolet3run* .text.*indicatif* .text.*console*)
    *(.text.*ferrolet_csi*)
    *(.text.*ferrolet_devices* .text.*ferrolet_topology* .text.*ferrolet_allocation*)
    *(.text.*ferrolet_images* .text.*ZSTD* .text.*HUF_* .text.*FSE_*)
    *(.text.*ferrolet_supervisor*)
    *(.text.*ferrolet_builtin* .text.*ferrolet_oci* .text.*ferrolet_cni*)
    *(.text.*ferrolet_interlink*)
    *(.text.*ferrolet_process*)
    *(.text.*virtual_node* .text.*ferrolet_node*provider*)
    *(.text.*ferrolet_stream* .text.*tungstenite* .text.*zlib_rs*)
    *(.text.*zbus* .text.*zvariant* .text.*ferrolet_systemd* .text.*7kubelet8shutdown*)
    *(.text.*x509_parser* .text.*asn1_rs* .text.*der_parser* .text.*ferrolet_certificates*)
    *(.text.*ferrolet_probe* .text.*rustls*tls12*)
    *(.text.*ferrolet_server* .text.*rustls*server* .text.*proto*h1* .text.*httparse* .text.*ferrolet_storage*logs*)
    *(.text.*ferrolet_cri* .text.*tonic* .text.*prost* .text.*ferrolet_linux* .text.*ferrolet_volumes*
      .text.*ferrolet_stats* .text.*ferrolet_housekeeping* .text.*ferrolet_manifests* .text.*8ferrolet7kubelet*)
  }
} INSERT AFTER .text;
