_target_: examples.recurrent.Recurrent
width: 128
