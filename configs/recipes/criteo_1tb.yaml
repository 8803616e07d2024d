# Criteo's 1 TB click logs as published (tab-separated, no header), with the table sizes of MLPerf's DLRM benchmark.
#   jagline plan criteo_1tb --world-size 8 --device cuda --memory 80GB
#   jagline train criteo_1tb --data 'day_*.gz' --out runs/criteo --nproc 8
# The sizes are for planning a cluster. The other settings are a starting point, and have not been tuned on this data.
data:
  label: label
  infer: false
  text:
    separator: tab
    header: false
    columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
              C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
              C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]

features:
  "I*": {type: number, scale: log, buckets: 0}
  "C*": {type: id, text: true}

embedding:
  dim: 128
  encoding: vocabulary
  optimizer: {name: rowwise_adagrad}
  # A vocabulary has one row more than its column has values, for unseen ones. MLPerf caps five tables at 40 million
  # rows; uncapped, C1 has 227605432, C10 130229467, C20 292775614, C21 40790948 and C22 187188510.
  tables:
    C1: {encoding: hash, size: 40000000}
    C2: {size: 39061}
    C3: {size: 17296}
    C4: {size: 7425}
    C5: {size: 20266}
    C6: {size: 4}
    C7: {size: 7123}
    C8: {size: 1544}
    C9: {size: 64}
    C10: {encoding: hash, size: 40000000}
    C11: {encoding: hash, size: 3067956}
    C12: {encoding: hash, size: 405282}
    C13: {size: 11}
    C14: {size: 2210}
    C15: {size: 11939}
    C16: {size: 156}
    C17: {size: 5}
    C18: {size: 977}
    C19: {size: 15}
    C20: {encoding: hash, size: 40000000}
    C21: {encoding: hash, size: 40000000}
    C22: {encoding: hash, size: 40000000}
    C23: {encoding: hash, size: 590152}
    C24: {size: 12974}
    C25: {size: 109}
    C26: {size: 37}

model:
  name: dcnv2
  hidden: [1024, 1024, 512, 256]

train:
  batch_size: 65536
  epochs: 1
